"""What unset keys mean for published weights. Records of ids have lengths that a test knows without a tokenizer."""

import json
from types import SimpleNamespace

import psutil
import pytest
import tomli
from support.checkpoints import stopped
from support.data import json_lines, write
from support.hugging_face import edit_json, save_random_llama
from support.runs import curve, logged, rows, small

from torchtrain import UserError, load_config, train
from torchtrain.checkpoint.named import checkpoint_at
from torchtrain.cli import main
from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.simulate import simulate
from torchtrain.config import defaults, dump_config
from torchtrain.config.defaults import Published, SourceSize
from torchtrain.config.flavors import FLAVORS
from torchtrain.startup.memory import MemoryEstimate


def examples(path, lengths):
    """Each has two targets."""
    records = [{"input_ids": [5 + i] * n, "labels": [-100] * (n - 2) + [5 + i] * 2} for i, n in enumerate(lengths)]
    return write(path, json_lines(records))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With a context of 400, and beside it 20 examples that need a sequence of 300 or more."""
    folder = tmp_path_factory.mktemp("defaults") / "base"
    save_random_llama(folder)
    edit_json(folder / "config.json", max_position_embeddings=400)
    examples(folder.parent / "data.jsonl", [301] + [90] * 19)
    return folder


def two_keys(folder, base, keys=None):
    place = {"job.dump_folder": str(folder), "job.device": "cpu", "training.precision": "float32"}
    start = {"model.init_from": str(base), "data.dataset": str(base.parent / "data.jsonl")}
    return load_config(overrides=place | start | (keys or {}))


@pytest.fixture(scope="module")
def run(base):
    folder = base.parent / "run"
    return folder, logged(train, two_keys(folder, base))[1]


def recorded(folder):
    return tomli.loads((folder / "config.toml").read_text())


def test_two_keys_train_on_each_example_once_and_measure_the_gain(run):
    folder, log = run
    first, *steps = rows(folder)
    assert steps[-1]["tokens"] == 2 * 19 and first["val_tokens"] == steps[-1]["val_tokens"] == 2
    assert first["step"] == 0 and steps[0]["lr"] < max(row["lr"] for row in steps) == 1e-4
    config = recorded(folder)
    assert config["optimizer"]["weight_decay"] == 0 and config["validation"]["fraction"] == 0.05
    assert {"epochs": 1, "seq_len": 384, "global_batch_size": 1}.items() <= config["training"].items()
    assert not {"micro_batch_size", "activation_checkpoint"} & config["training"].keys()
    before_steps = log[: log.index("loss")]
    assert all(said in before_steps for said in ("lr = 0.0001", "seq_len = 384", "micro_batch_size = 1"))


def test_the_same_command_finds_the_run_finished_and_its_best_is_the_best(run, base):
    folder, _ = run
    for config in (two_keys(folder, base), load_config(folder / "config.toml")):
        assert "already finished" in logged(train, config)[1]
    best = min((row for row in rows(folder) if "val_loss" in row), key=lambda row: row["val_loss"])
    assert checkpoint_at(folder.with_name("run@best")).name == f"step-{best['step']}"


def test_examples_that_are_repeated_on_purpose_are_all_trained_on(base, tmp_path):
    path = examples(tmp_path / "data.jsonl", [10, 11])
    write(path, path.read_text() * 20)
    train(two_keys(tmp_path / "run", base, {"data.dataset": str(path)}))
    assert rows(tmp_path / "run")[-1]["tokens"] == 2 * 40


@pytest.mark.slow
def test_a_resume_on_another_mesh_is_the_same_run(ranks, run, base, tmp_path):
    stopped(two_keys(tmp_path / "run", base), 2)
    ranks(4)(train, two_keys(tmp_path / "run", base, {"parallelism.tensor_parallel_degree": 2}))
    assert curve(tmp_path / "run") == [pytest.approx(row, rel=1e-4) for row in curve(run[0])]


def test_data_prepare_and_config_agree_with_train_or_say_what_is_open(run, base, capsys):
    flags = [f"--model.init_from={base}", f"--data.dataset={base.parent}/data.jsonl"]
    for arguments in (flags, [str(run[0])]):
        assert main(["data", *arguments, "--step=3", "--json"]) == 0
    before_the_run, of_the_run = map(json.loads, capsys.readouterr().out.splitlines())
    assert before_the_run == of_the_run
    status, log = logged(main, ["prepare", *flags])
    assert status == 0 and log.splitlines()[0] in run[1] and "chosen" in log.splitlines()[0]

    capsys.readouterr()
    assert main(["config", *flags, "--optimizer.lr=0.5"]) == 0
    printed = capsys.readouterr().out
    assert "training.seq_len" in printed.splitlines()[0] and "optimizer.lr" not in printed.splitlines()[0]
    tables = tomli.loads(printed)
    assert tables["optimizer"]["lr"] == 0.5 and not {"steps", "seq_len"} & tables["training"].keys()


@pytest.mark.slow
def test_plan_says_what_it_assumes(base, capsys):
    assert main(["plan", "--gpus=1", "--gpu-type=h100", f"--model.init_from={base}"]) == 0
    printed = capsys.readouterr().out
    assert "assumes training.seq_len = 400" in printed and "steps of 64 x 400 tokens" in printed


def test_the_defaults_pass_through_a_run_that_began_with_published_weights_and_no_other(run, base, tmp_path):
    data = {"data.dataset": str(base.parent / "data.jsonl"), "training.steps": 1}
    train(two_keys(tmp_path / "second", run[0], data | {"lora.rank": 2}))
    assert recorded(tmp_path / "second")["optimizer"]["lr"] == 1e-3

    train(small(tmp_path / "ours", training__steps=1))
    train(small(tmp_path / "from-ours", model__init_from=str(tmp_path / "ours"), training__steps=1))
    config = recorded(tmp_path / "from-ours")
    assert config["optimizer"]["weight_decay"] == 0.1 and config["validation"]["fraction"] == 0


def test_keys_that_are_set_stand_and_a_micro_batch_does_not_set_the_batch(base, tmp_path):
    other = examples(tmp_path / "other.jsonl", [390])
    keys = {"training.steps": 1, "optimizer.lr": 8e-4, "training.micro_batch_size": 4}
    train(two_keys(tmp_path / "run", base, keys | {"validation.dataset": str(other), "lr_scheduler.warmup_steps": 0}))
    first, step = rows(tmp_path / "run")
    assert step["lr"] == 8e-4 and first["val_tokens"] == 2
    training = recorded(tmp_path / "run")["training"]
    assert (training["seq_len"], training["global_batch_size"]) == (400, 1)  # 512 would be beyond the context


def test_examples_beyond_the_context_are_refused(base, tmp_path):
    data = examples(tmp_path / "long.jsonl", [500, 30, 30])
    with pytest.raises(UserError, match=r"1 of 3 examples is longer .*data\.overlong"):
        train(two_keys(tmp_path / "run", base, {"data.dataset": str(data)}))


@pytest.mark.parametrize("keys", [{"job.config_version": 2}, {"model.name": "llama3"}])
def test_a_config_of_version_2_or_of_torchtitan_has_nothing_chosen(keys):
    config = load_config(overrides=keys | {"model.init_from": "owner/name"})
    assert defaults.assume_much_data(config, Published(4096, 8192)) == {}
    assert tomli.loads(dump_config(config))["optimizer"]["lr"] == 8e-4


@pytest.mark.parametrize(("dim", "full", "lora"), [(576, 7e-5, 7e-4), (4096, 1e-5, 2e-4), (8192, 5e-6, 2e-4)])
def test_the_rate_falls_with_the_width_and_is_higher_for_lora(dim, full, lora):
    configs = [load_config(overrides={"model.init_from": "a/b", "lora.rank": rank}) for rank in (0, 8)]
    assert [defaults.choose_schedule(each, Published(dim, 8192))["optimizer.lr"] for each in configs] == [full, lora]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SourceSize(tokens=1000, examples=19, longest=60, text_tokens=0), (128, 0.0, 1)),
        (SourceSize(tokens=50_000, examples=300, longest=385, text_tokens=0), (384, 0.05, 4)),
        (SourceSize(tokens=10**8, examples=50_000, longest=8000, text_tokens=0), (8064, 0.003, 8)),
        (SourceSize(tokens=20_000, examples=0, longest=0, text_tokens=20_000), (512, 0.05, 1)),
        (SourceSize(tokens=10**9, examples=0, longest=0, text_tokens=10**9), (2048, 0.0003, 16)),
    ],
)
def test_the_length_the_hold_out_and_the_batch_follow_the_data(source, expected):
    seq_len = defaults.choose_seq_len(Published(4096, 8192), [source])
    batch_size = defaults.choose_batch_size(load_config(), source.tokens // seq_len, seq_len)
    assert (seq_len, defaults.choose_fraction([source], seq_len), batch_size) == expected


def test_less_memory_gives_smaller_micro_batches_then_checkpointing_and_the_same_losses(base, tmp_path, monkeypatch):
    chosen, keys = {}, {"training.steps": 2, "training.global_batch_size": 4}

    def note(run, step):
        if step == 1:
            first_micro_batch = next(run.loader.batches(0, 1))[0]
            chosen[mib] = len(first_micro_batch.tokens), run.config.training.activation_checkpoint

    for mib in (1000, 8, 1):
        monkeypatch.setattr(psutil, "virtual_memory", lambda mib=mib: SimpleNamespace(available=mib * 2**20))
        train(two_keys(tmp_path / str(mib), base, keys), after_step=note)
    assert chosen == {1000: (4, "none"), 8: (1, "none"), 1: (1, "full")}
    for mib in (8, 1):
        assert curve(tmp_path / str(mib)) == [pytest.approx(row, rel=1e-5) for row in curve(tmp_path / "1000")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "gpus", "tp", "rank", "mode"),
    [
        ("qwen3-0.6B", 1, 1, 0, "none"),
        ("llama3-8B", 1, 1, 16, "selective"),
        ("llama3-8B", 8, 2, 0, "full"),
        ("qwen3_5_moe-35B-A3B", 8, 1, 16, "selective"),
    ],
)
def test_the_memory_estimate_is_a_little_above_a_simulated_steps_peak(flavor, gpus, tp, rank, mode):
    keys = {"model.flavor": flavor, "lora.rank": rank, "parallelism.tensor_parallel_degree": tp}
    keys |= {"training.seq_len": 4096, "training.micro_batch_size": 2, "training.global_batch_size": 4 * gpus // tp}
    config = load_config(overrides=keys | {"training.precision": "bfloat16", "training.activation_checkpoint": mode})
    (step,) = simulate([Candidate.of(config, gpus)])
    estimate = MemoryEstimate(config, FLAVORS[flavor], gpus // tp, "cuda").peak(2 * 4096, mode)
    assert 1 <= estimate / step.peak <= 1.5


def test_a_warm_up_that_outlasts_the_epochs_or_tokens_is_refused(tmp_path):
    for length in ({"training__epochs": 0.1}, {"training__tokens": 7 * 13 * 5}):
        with pytest.raises(UserError, match=r"warmup_steps = 5, but training\.(epochs|tokens) .*warmup_fraction"):
            train(small(tmp_path / "run", lr_scheduler__warmup_steps=5, **length))
    train(small(tmp_path / "run", lr_scheduler__warmup_steps=4, training__tokens=7 * 13 * 5))
    assert rows(tmp_path / "run")[-1]["lr"] == 3e-3


def test_hidden_dim_follows_dim_unless_it_is_set_or_the_config_is_of_version_2():
    def hidden_dim(**keys):
        return load_config(overrides={key.replace("__", "."): x for key, x in keys.items()}).model.shape().hidden_dim

    assert [hidden_dim(model__dim=dim) for dim in (64, 256, 1024)] == [192, 768, 3072]
    assert hidden_dim(model__flavor="llama3-8B", model__dim=2048) == 7168
    assert hidden_dim(model__dim=64, model__hidden_dim=50) == 50
    assert hidden_dim(model__dim=64, job__config_version=2) == 768

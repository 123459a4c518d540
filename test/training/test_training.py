"""Whole runs, from a config to what they leave in the dump folder."""

import itertools
import json
import logging
import math
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.checkpoints import stopped
from support.runs import (
    REFERENCE_RATES,
    TORCHRUN,
    as_file,
    curve,
    logged,
    rows,
    run,
    saved_state,
    small,
    train_or_error,
    train_with_hook,
    write_text,
)
from support.watch import Watch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchtrain import UserError, load_config, train
from torchtrain.datasets import prepare_corpus, validation_batches
from torchtrain.models import Llama
from torchtrain.training import reporter
from torchtrain.training.results import read_back


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    config = small(tmp_path_factory.mktemp("baseline") / "run", optimizer__lr=8e-4, metrics__enable_tensorboard=True)
    assert train(config).finished
    return config


def varied(baseline, folder, **overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config(baseline.dump_folder / "config.toml", {"job.dump_folder": str(folder / "run")} | keys)


def test_metrics_jsonl_has_each_step(baseline):
    logged_rows = rows(baseline.dump_folder)
    assert [row["step"] for row in logged_rows] == list(range(1, 11))
    assert [row["lr"] for row in logged_rows] == pytest.approx(REFERENCE_RATES, abs=1e-8)
    assert [row["tokens"] for row in logged_rows] == [7 * 13 * step for step in range(1, 11)]
    assert all(row["tokens_per_s"] == pytest.approx(7 * 13 / row["step_seconds"]) for row in logged_rows)
    assert logged_rows[-1]["loss"] < logged_rows[0]["loss"]


def test_tensorboards_own_reader_finds_the_tags_and_values(baseline):
    (folder,) = (baseline.dump_folder / "tb").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    tags = {"loss_metrics/global_avg_loss": "loss", "loss_metrics/global_max_loss": "max_loss", "wps": "tokens_per_s"}
    tags |= {
        key: key for key in ("grad_norm", "lr", "tokens", "memory_current/resident_gib", "memory_peak/resident_gib")
    }
    for tag, key in tags.items():
        found = {event.step: event.value for event in events.Scalars(tag)}
        assert found == pytest.approx({row["step"]: row[key] for row in rows(baseline.dump_folder)}, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "tp", "micro"), [(2, 2, None), (3, 1, 2), (1, 4, 3), (4, 1, 1)])
@pytest.mark.exhaustive(but=["cpu-2-2-None", "cpu-3-1-2"])
def test_the_resolved_config_gives_the_same_curve_on_any_mesh(ranks, device, baseline, tmp_path, dp, tp, micro):
    mesh = {"parallelism__tensor_parallel_degree": tp, "training__micro_batch_size": micro, "job__device": device}
    config = varied(baseline, tmp_path, **mesh)
    assert all(result.finished for result in ranks(dp * tp, device)(train, config))
    assert curve(config.dump_folder) == [pytest.approx(row, abs=1e-5) for row in curve(baseline.dump_folder)]
    for row in rows(config.dump_folder):
        assert row["wps"] == pytest.approx(row["tokens_per_s"] / (dp * tp))
        assert row["max_loss"] > row["loss"] if dp > 1 else row["max_loss"] == row["loss"]


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "model.dim": 48,
        "model.n_layers": 1,
        "model.n_heads": 2,
        "model.n_kv_heads": 1,
        "model.hidden_dim": 20,
        "model.vocab_size": 400,
        "model.norm_eps": 0.5,
        "model.rope_theta": 10.0,
        "model.rope_scaling": {"original_max_position_embeddings": 4},
        "model.tie_embeddings": True,
        "model.depth_init": False,
        "tokenizer.vocab_size": 280,
        "data.shuffle": False,
        "training.seq_len": 9,
        "training.global_batch_size": 3,
        "training.max_norm": 1e-7,
        "training.seed": 1,
        "training.precision": "bfloat16",
        "optimizer.name": "Adam",
        "optimizer.lr": 0.01,
        "optimizer.beta1": 0.1,
        "optimizer.beta2": 0.1,
        "optimizer.eps": 0.1,
        "optimizer.weight_decay": 10.0,
        "lr_scheduler.warmup_steps": 0,
        "lr_scheduler.decay_type": "sqrt",
        "lr_scheduler.decay_fraction": 0.2,
        "lr_scheduler.min_lr_factor": 0.9,
    }.items(),
)
def test_each_key_that_should_change_the_curve_does(baseline, tmp_path, key, value):
    config = varied(baseline, tmp_path, **{key: value}, checkpoint__enable=False, metrics__enable_tensorboard=False)
    train(config)
    assert curve(config.dump_folder, ["loss"]) != curve(baseline.dump_folder, ["loss"])


@pytest.mark.slow
def test_mask_documents_reaches_the_model_on_any_mesh(ranks, tmp_path):
    data = tmp_path / "short.jsonl"
    data.write_text("".join(json.dumps({"text": f"rank {i} of {i * i}"}) + "\n" for i in range(99)))
    curves = []
    for name, tp, mask in (("plain", 1, False), ("masked", 1, True), ("sharded", 2, True)):
        keys = {"data__mask_documents": mask, "parallelism__tensor_parallel_degree": tp}
        ranks(tp * tp)(train, small(tmp_path / name, data__dataset=str(data), **keys))
        curves.append([row["loss"] for row in rows(tmp_path / name)])
    assert curves[1] == pytest.approx(curves[2], abs=1e-5)
    assert curves[1] != pytest.approx(curves[0], abs=1e-4)


def operators_of_a_run(config):
    """How often a step gathered weights, ran a norm and compiled a block."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def after_step(_run, step):
        (profile.start if step == 1 else profile.stop)()

    with mock.patch("torch.compile", side_effect=lambda function, **_: function) as compiler:
        train(config, after_step=after_step)
    counts = {event.key: event.count for event in profile.key_averages()}
    blocks = [call for call in compiler.call_args_list if "parallelisms" in call.args[0].__module__]  # not the loss
    return counts["c10d::_allgather_base_"], counts["aten::rms_norm"], len(blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "gathers", "norms", "compiled"),
    [
        ({}, 7, 5, 0),  # two blocks twice, the embedding, the head and the rest; two norms a block, and the last
        ({"parallelism__reshard_after_forward": False}, 5, 5, 0),
        ({"training__activation_checkpoint": "full"}, 7, 9, 0),
        ({"training__micro_batch_size": 2}, 14, 10, 0),
        ({"training__compile": True}, 7, 5, 2),
    ],
)
def test_each_key_that_should_change_only_the_work_does(ranks, tmp_path, keys, gathers, norms, compiled):
    config = small(tmp_path / "run", training__steps=2, **keys)
    assert ranks(2)(operators_of_a_run, config) == [(gathers, norms, compiled)] * 2


def test_deterministic_kernels_are_on_for_the_run_alone_and_change_nothing_on_a_cpu(baseline, tmp_path):
    # In this mode torch fills new memory with NaN, so an equal curve also shows that none is read before it is written.
    config, seen = varied(baseline, tmp_path, debug__deterministic=True), []
    train_with_hook(config, lambda *_: seen.append(torch.are_deterministic_algorithms_enabled()))
    assert seen == [True] * 10 and not torch.are_deterministic_algorithms_enabled()
    assert curve(config.dump_folder) == curve(baseline.dump_folder)


SWEEP = """
import os, sys, time, torchtrain
for i in range(3):
    time.sleep(int(os.environ["RANK"]) == i)  # the others would find this rank's address of the run before
    torchtrain.train(torchtrain.load_config(sys.argv[1], {"job.dump_folder": f"run-{i}", "training.steps": 1}))
"""


@pytest.mark.slow
def test_one_program_trains_several_times_under_torchrun(baseline, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    status, output = run([*TORCHRUN, "--nproc-per-node=3", "sweep.py", baseline.dump_folder / "config.toml"], tmp_path)
    assert status == 0, output
    first = rows(baseline.dump_folder)[0]["loss"]
    assert [rows(tmp_path / f"run-{i}")[0]["loss"] for i in range(3)] == pytest.approx([first] * 3, abs=1e-5)


def test_a_micro_batch_alone_sets_the_global_batch(ranks, tmp_path):
    ranks(2)(train, small(tmp_path / "run", training__global_batch_size=None, training__micro_batch_size=3))
    assert load_config(tmp_path / "run/config.toml").training.global_batch_size == 6
    train(small(tmp_path / "run", training__global_batch_size=None, training__micro_batch_size=3, training__steps=11))
    assert rows(tmp_path / "run")[-1]["tokens"] == 11 * 6 * 13


def test_log_freq_keeps_the_first_and_last_steps_and_reads_nothing_between(baseline, tmp_path):
    config, reads, n_read = varied(baseline, tmp_path, metrics__log_freq=4), [], []

    def counted(results, dp):
        n_read.append(len(results))
        return read_back(results, dp)

    with mock.patch.object(reporter, "read_back", counted), Watch() as watch:
        train_with_hook(config, lambda step, _: reads.append(watch.reads))
    assert curve(config.dump_folder) == [row for row in curve(baseline.dump_folder) if row["step"] in (1, 4, 8, 10)]
    assert n_read == [1, 3, 4, 2]
    assert reads[3] == reads[6]  # from the end of step 4 to that of step 7


def test_a_fresh_run_moves_the_earlier_metrics_aside(tmp_path):
    for steps in (3, 2):
        train(small(tmp_path / "run", training__steps=steps, checkpoint__enable=False))
    (earlier,) = (tmp_path / "run").glob("metrics.*.jsonl")
    assert (len(earlier.read_text().splitlines()), len(rows(tmp_path / "run"))) == (3, 2)
    assert not (tmp_path / "run/checkpoint").exists() and not (tmp_path / "run/tb").exists()


def test_norm_weights_move_in_bfloat16(tmp_path):
    keys = {"optimizer__lr": 1e-4, "lr_scheduler__warmup_steps": 0, "lr_scheduler__decay_type": "constant"}
    train(small(tmp_path / "run", training__precision="bfloat16", **keys))
    weight = saved_state(tmp_path / "run/checkpoint/step-10")["model"]["norm.weight"]
    assert weight.dtype == torch.float32 and weight.min().item() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.slow
def test_all_ranks_write_traces_of_the_steps_that_are_due(ranks, tmp_path):
    keys = {"profiling__enable": True, "profiling__interval": 2, "profiling__folder": "a/b"}
    ranks(4)(train, small(tmp_path / "run", training__steps=5, parallelism__tensor_parallel_degree=2, **keys))
    assert sorted(os.listdir(tmp_path / "run/a/b")) == ["iteration_2", "iteration_4"]
    for step, rank in itertools.product((2, 4), range(4)):
        trace = json.loads((tmp_path / f"run/a/b/iteration_{step}/rank{rank}_trace.json").read_text())
        assert any(event["name"] == "aten::_fused_adamw_" for event in trace["traceEvents"])


@pytest.mark.slow
def test_weights_and_biases_gets_each_row_offline(tmp_path):
    config = small(tmp_path / "run", training__steps=2, metrics__enable_wandb=True)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    status, output = run(
        [sys.executable, "-m", "torchtrain", "train", as_file(config), "--nproc=1"], tmp_path, **offline
    )
    assert status == 0, output
    (record,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    content = record.read_bytes()
    assert b"loss_metrics/global_avg_loss" in content
    assert all(repr(row["loss"]).encode() in content for row in rows(tmp_path / "run"))


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r'pip install "\.\[wandb\]"'):
        train(small(tmp_path / "run", metrics__enable_wandb=True))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model__vocab_size": 100}, "301 tokens, more than the embedding's rows: model.vocab_size = 100"),
        ({"data__dataset": "./absent.txt"}, "absent.txt"),
        ({"tokenizer__path": "./absent.model"}, "absent.model"),
        ({"parallelism__data_parallel_degree": 3}, "the world size is 2 ranks"),
        ({"job__dump_folder": "/dev/null/run"}, "cannot write to /dev/null/run"),
    ],
)
def test_bad_input_is_the_same_error_on_all_ranks_before_the_model_is_built(ranks, tmp_path, keys, expected):
    for error, log in ranks(2)(logged, train_or_error, small(tmp_path / "run", **keys)):
        assert isinstance(error, UserError) and expected in str(error)
        assert "parameters" not in log


def train_on_own_text(config, folder):
    config = config.replace({"data.dataset": str(write_text(folder / f"{dist.get_rank()}.txt", seed=dist.get_rank()))})
    return train_or_error(config)


def test_ranks_with_different_data_are_refused(ranks, tmp_path):
    for error in ranks(2)(train_on_own_text, small(tmp_path / "run"), tmp_path):
        assert "rank 1 and rank 0 differ in their" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "tp"), [(1, 1), (4, 1), (2, 2)])
def test_validation_counts_each_target_once_and_leaves_the_curve_alone(ranks, baseline, tmp_path, dp, tp):
    held_out = write_text(tmp_path / "held_out.txt", n_words=10, seed=5)
    keys = {"validation__dataset": str(held_out), "validation__interval": 4, "parallelism__tensor_parallel_degree": tp}
    config = varied(baseline, tmp_path, **keys)
    ranks(dp * tp)(train, config)
    assert [row["loss"] for row in rows(config.dump_folder)] == pytest.approx(
        [row["loss"] for row in rows(baseline.dump_folder)], abs=1e-5 * (dp * tp > 1)
    )
    measured = [row for row in rows(config.dump_folder) if "val_loss" in row]
    assert [row["step"] for row in measured] == [4, 8, 10]

    corpus = prepare_corpus(config.data, config.tokenizer, config.validation, seq_len=13, default_vocab_size=301)
    assert len(corpus.validation) < 4, "some ranks should have nothing to count"
    sizes = {"global_batch_size": 4, "micro_batch_size": None, "steps": None, "rank": 0, "size": 1}
    ((batch,),) = validation_batches(corpus.validation, **sizes)
    model = Llama(load_config(as_file(config), {"model.vocab_size": 301}).model.shape())
    model.load_state_dict(saved_state(config.dump_folder / "checkpoint/step-10")["model"])
    logits = model(torch.from_numpy(batch.tokens))
    expected = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten()).item()
    assert measured[-1]["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert measured[-1]["val_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert measured[-1]["val_tokens"] == len(corpus.tokenizer.encode(held_out.read_text())) + 1  # and EOS


def test_validation_steps_limit_the_measurement(tmp_path):
    train(small(tmp_path / "run", validation__fraction=0.5, validation__steps=1))
    assert rows(tmp_path / "run")[-1]["val_tokens"] == 7 * 13


@pytest.mark.parametrize(
    ("terminal", "environment", "coloured"),
    [(True, {}, True), (False, {}, False), (True, {"NO_COLOR": "1"}, False), (True, {"SLURM_JOB_ID": "7"}, False)],
)
def test_colour_only_on_a_terminal_outside_slurm(tmp_path, monkeypatch, terminal, environment, coloured):
    for name in ("NO_COLOR", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch.dict(os.environ, environment), mock.patch.object(sys.stdout, "isatty", return_value=terminal):
        _, log = logged(train, small(tmp_path / "run", training__steps=1, job__description="my note"))
    assert ("\033[" in log) == coloured and "my note" in log
    assert logging.getLogger("torchtrain").level == logging.INFO


def test_the_log_gives_the_epochs_of_each_weighted_source(tmp_path):
    paths = [str(write_text(tmp_path / f"{n}.txt", n_words=n)) for n in (400, 4000)]
    config = small(tmp_path / "run", data__dataset=[{"path": path, "weight": 1} for path in paths], training__steps=2)
    short, long = map(float, re.findall(r"(\S+) epochs of", logged(train, config)[1]))
    assert short == pytest.approx(10 * long, rel=0.1)


def test_a_validation_at_the_start_is_of_the_initial_weights_and_stands_once(tmp_path):
    train(small(tmp_path / "frozen", optimizer__lr=0.0, training__steps=1, validation__fraction=0.1))
    config = small(tmp_path / "run", validation__at_start=True, validation__fraction=0.1)
    stopped(config, 2)
    train(config)
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(11))
    assert rows(tmp_path / "run")[0]["val_loss"] == rows(tmp_path / "frozen")[0]["val_loss"]

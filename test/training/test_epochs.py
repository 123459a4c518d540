"""Whole examples, epochs and stages in real runs."""

import random
import re
import shutil

import pytest
import torch
from support.checkpoints import stopped
from support.data import json_lines, write
from support.hugging_face import fine_tuning, save_random_llama, their_tokenizer
from support.runs import curve, logged, rows, small, train_or_error, write_text

from torchtrain import UserError, load_config, train
from torchtrain.commands.prepare import prepare
from torchtrain.config import dump_config
from torchtrain.evaluation.dataset import evaluate


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A model, examples, and transformers' loss and count of targets over them, each in a sequence by itself."""
    folder, generator = tmp_path_factory.mktemp("examples"), random.Random(0)
    model, tokenizer = save_random_llama(folder / "model"), their_tokenizer(folder / "model")
    words = ["mesh", "rank", "shard", "token", "loss"]
    pairs = [[" ".join(generator.choices(words, k=generator.randint(1, 6))) for _ in range(2)] for _ in range(11)]
    path = write(folder / "examples.jsonl", json_lines({"instruction": ask, "output": say} for ask, say in pairs))
    loss_sum = count = 0
    for ask, say in pairs:
        prompt = tokenizer.encode(f"### Instruction:\n{ask}\n\n### Response:\n")
        response = [*tokenizer.encode(say, add_special_tokens=False), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + response])
        with torch.no_grad():
            loss_sum += model(torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count += len(response)
    return folder / "model", str(path), loss_sum / count, count


@pytest.mark.parametrize(
    ("n_ranks", "tp", "cp"), [(1, 1, 1), *(pytest.param(4, *mesh, marks=pytest.mark.slow) for mesh in [(2, 1), (1, 2)])]
)
def test_packed_examples_have_the_loss_of_each_alone_in_transformers(alone, ranks, tmp_path, n_ranks, tp, cp):
    model, data, loss, count = alone
    keys = {"data__dataset": data, "training__seq_len": 180, "training__epochs": 1, "checkpoint__enable": False}
    keys |= {"parallelism__tensor_parallel_degree": tp, "parallelism__context_parallel_degree": cp}
    config = fine_tuning(tmp_path / "run", model, **keys)
    ranks(n_ranks)(train, config) if n_ranks > 1 else train(config)
    (row,) = rows(tmp_path / "run")
    assert (row["loss"], row["tokens"]) == (pytest.approx(loss, abs=1e-5), count)


@pytest.mark.parametrize("seq_len", [90, 300])
def test_eval_gives_that_loss_at_any_length_that_fits(alone, seq_len):
    model, data, loss, count = alone
    keys = {"data.dataset": data, "training.seq_len": seq_len, "training.precision": "float32", "job.device": "cpu"}
    figures = evaluate(str(model), load_config(overrides=keys))
    assert (figures["loss"], figures["tokens"]) == (pytest.approx(loss, abs=1e-5), count)


def test_a_run_of_epochs_resumes_and_its_schedule_spans_them(alone, tmp_path):
    model, data, _, count = alone
    keys = {"data__dataset": data, "training__seq_len": 90, "training__epochs": 2, "training__global_batch_size": 5}
    train(fine_tuning(tmp_path / "whole", model, **keys))
    stopped(fine_tuning(tmp_path / "run", model, **keys), 2)
    result, log = logged(train, load_config(tmp_path / "run/config.toml"))
    assert result.finished and "changed since" not in log and curve(tmp_path / "run") == curve(tmp_path / "whole")
    assert result.metrics["tokens"] == 2 * count
    assert result.metrics["lr"] == pytest.approx(3e-3 / (result.step - 2))


def test_whole_examples_and_stages_go_on_from_a_prepared_folder(alone, tmp_path):
    model, data, _, _ = alone
    stages = [{"from_step": 3, "seq_len": 200}]
    keys = {"training__seq_len": 90, "training__steps": 4, "validation__fraction": 0.2, "stages": stages}
    train(fine_tuning(tmp_path / "whole", model, data__dataset=data, **keys))
    stopped(config := fine_tuning(tmp_path / "run", model, data__dataset=data, **keys), 1)
    prepare(config, out=tmp_path / "prepared")
    train(fine_tuning(tmp_path / "run", model, data__dataset=str(tmp_path / "prepared"), **keys))
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")


def staged(folder, stages, **keys):
    return small(folder, **{"stages": stages, "training__steps": 8, "validation__fraction": 0.1} | keys)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Stages of every kind, and a run that had them from the start."""
    folder = tmp_path_factory.mktemp("stages")
    text, better = (str(write_text(folder / name, 900, seed)) for seed, name in enumerate(["text.txt", "better.txt"]))
    stages = [
        {"from_step": 3, "global_batch_size": 5},
        {"from_step": 5, "dataset": [{"path": better, "weight": 2}, {"path": text, "weight": 1}]},
        {"from_step": 7, "seq_len": 22},
    ]
    train(staged(folder / "whole", stages))
    return folder, stages


def test_each_stage_has_its_own_size(recipe):
    folder, _ = recipe
    tokens = [0] + [row["tokens"] for row in rows(folder / "whole")]
    assert torch.tensor(tokens).diff().tolist() == [7 * 13] * 2 + [5 * 13] * 4 + [5 * 22] * 2


@pytest.mark.slow
def test_a_branch_that_adds_stages_on_another_mesh_equals_the_run_that_had_them(recipe, ranks):
    folder, stages = recipe
    stopped(staged(folder / "trunk", stages[:1]), 4)
    keys = {"checkpoint__branch_from": str(folder / "trunk"), "parallelism__tensor_parallel_degree": 2}
    ranks(4)(train, staged(folder / "branch", stages, **keys))
    keys = ["step", "loss", "grad_norm", "lr", "tokens", "val_loss", f"val_loss/{folder / 'better.txt'}"]
    assert curve(folder / "branch", keys) == [pytest.approx(row, abs=1e-5) for row in curve(folder / "whole", keys)[4:]]


def test_a_resume_may_edit_the_stages_that_have_not_begun_and_no_others(recipe):
    folder, stages = recipe
    stopped(staged(folder / "run", [*stages[:2], {"from_step": 6, "seq_len": 4}]), 5)
    for edited, named in [
        (stages[1:], "Only stages from step 6 on"),
        ([stages[0] | {"global_batch_size": 4}, *stages[1:]], "Only stages from step 6 on"),
        ([stages[0], stages[1] | {"dataset": str(folder / "better.txt")}], "the dataset from step 5 is"),
    ]:
        error = train_or_error(staged(folder / "run", edited))
        assert isinstance(error, UserError) and named in str(error)
    _, log = logged(train, staged(folder / "run", stages))
    assert "stages is" in log and curve(folder / "run") == curve(folder / "whole")


def with_advised_stage(config, error):
    (path := config.dump_folder.with_suffix(".toml")).write_text(
        dump_config(config) + re.search(r"\n\[\[stages]]\n.*\n.*\n", str(error))[0]
    )
    return load_config(path)


def test_the_refusal_of_other_data_gives_the_stage_that_does_it(recipe):
    folder, stages = recipe
    stopped(config := staged(folder / "advised", []), 4)
    error = train_or_error(staged(folder / "advised", [], data__dataset=stages[1]["dataset"]))
    assert [stage.model_dump(exclude_none=True) for stage in with_advised_stage(config, error).stages] == [stages[1]]


def test_each_source_has_the_validation_loss_that_it_has_alone(recipe, tmp_path):
    folder, _ = recipe
    names = [str(write_text(tmp_path / f"{n}.txt", n, seed=n)) for n in (30, 170)]
    keys = {"training__steps": 1, "validation__dataset": names, "data__dataset": str(folder / "text.txt")}
    row = train(small(tmp_path / "run", **keys)).metrics

    def measured(dataset):
        return evaluate(str(tmp_path / "run"), load_config(overrides={"data.dataset": dataset, "job.device": "cpu"}))

    assert [row[f"val_loss/{name}"] for name in names] == pytest.approx([measured(n)["loss"] for n in names], abs=1e-5)
    both = measured(names)
    assert (row["val_loss"], row["val_tokens"]) == (pytest.approx(both["loss"], abs=1e-5), both["tokens"])


def test_a_few_validation_steps_mean_the_same_sequences_in_each_stage_and_pass_no_source_by(tmp_path):
    names = [str(write_text(tmp_path / f"{n}.txt", n, seed=n)) for n in (500, 5)]
    keys = {"validation__dataset": names, "validation__steps": 1, "validation__interval": 1, "optimizer__lr": 0.0}
    stages = [{"from_step": 2, "global_batch_size": 3}]
    train(small(tmp_path / "run", training__steps=2, stages=stages, checkpoint__enable=False, **keys))
    first, second = curve(tmp_path / "run", ["val_tokens", "val_loss", *(f"val_loss/{name}" for name in names)])
    assert first == pytest.approx(second, abs=1e-5) and first["val_tokens"] == 7 * 13
    assert first["val_loss"] == pytest.approx(first[f"val_loss/{names[0]}"]) != first[f"val_loss/{names[1]}"]


@pytest.mark.slow
def test_idle_ranks_and_stages_that_never_begin_are_warned_of(ranks, tmp_path):
    keys = {"training__steps": 1, "training__global_batch_size": 3, "checkpoint__enable": False}
    _, log = ranks(4)(logged, train, small(tmp_path / "run", stages=[{"from_step": 2, "seq_len": 5}], **keys))[0]
    assert "1 of them compute only padding" in log and "the stage from step 2 never begins" in log


def test_a_model_and_data_that_are_named_otherwise_still_resume(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(alone[0], "../base", dirs_exist_ok=True)
    write_text(tmp_path / "text.txt")
    stopped(fine_tuning("outputs", "../base", data__dataset="."), 2)
    result, log = logged(train, fine_tuning("outputs", "./../base/", data__dataset=".", training__steps=3))
    assert result.finished and "resumed from" in log


def test_edited_files_are_refused_with_a_stage_that_goes_on(tmp_path):
    stopped(config := small(tmp_path / "run", training__steps=4, model__n_layers=1), 2)
    write_text(tmp_path / "text.txt", n_words=401)
    error = train_or_error(config)
    assert isinstance(error, UserError)
    _, log = logged(stopped, config := with_advised_stage(config, error), 1)
    assert "resumed from" in log and "fresh order" in log
    result, log = logged(train, config)
    assert result.finished and "the data has changed" not in log

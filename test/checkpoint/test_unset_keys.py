"""A resume or a branch takes its checkpoint's value for each key that affects the losses and that is not set."""

import json
import shutil
from dataclasses import replace

import pytest
from support.checkpoints import stopped
from support.runs import curve, logged, rows, small, train_or_error

from torchtrain import UserError, load_config, train
from torchtrain.checkpoint.changes import saved_values
from torchtrain.checkpoint.manifest import read_manifest
from torchtrain.commands.show_data import show_data
from torchtrain.config.flavors import FLAVORS

KEYS = {
    "model__n_layers": 1,
    "training__tokens": 7 * 13 * 4,
    "training__seed": 3,
    "training__spike_factor": 5.0,
    "lr_scheduler__warmup_fraction": 0.25,
    "lr_scheduler__decay_steps": 2,
    "validation__fraction": 0.1,
    "metrics__layer_norms": True,
    "stages": [{"from_step": 4, "global_batch_size": 8}],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A whole run of four steps, and one that stopped after two."""
    folder = tmp_path_factory.mktemp("unset")
    train(small(folder / "whole", **KEYS))
    stopped(small(folder / "stopped", **KEYS), 2)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def only(folder, keys=None):
    return load_config(overrides={"job.dump_folder": str(folder), "job.device": "cpu"} | (keys or {}))


def test_a_resume_needs_only_the_dump_folder_and_says_what_it_took(runs, run):
    _, log = logged(train, only(run, {"training.micro_batch_size": 2}))
    assert curve(run) == [pytest.approx(row, abs=1e-5) for row in curve(runs / "whole")]
    assert "training.seed = 3" in log and "changed since" not in log
    assert not load_config(run / "config.toml").metrics.layer_norms  # a free key comes from the command


def test_a_branch_and_the_data_command_take_the_trunks_values(runs, tmp_path, capsys):
    trunk = runs / "stopped"
    show_data([str(trunk)], step=4, as_json=True)
    show_data([f"--checkpoint.branch_from={trunk}"], step=4, as_json=True)
    of_trunk, of_branch = map(json.loads, capsys.readouterr().out.splitlines())
    assert of_branch == of_trunk and len(of_trunk) == 8
    train(only(tmp_path / "branch", {"checkpoint.branch_from": str(trunk)}))
    assert curve(tmp_path / "branch") == curve(runs / "whole")[2:]


def test_a_key_that_is_set_counts_even_at_its_default_and_displaces_its_alternatives(run):
    keys = {"training.steps": 5, "lr_scheduler.warmup_steps": 2, "lr_scheduler.decay_fraction": 1.0}
    train(only(run, keys | {"optimizer.lr": 9e-4, "training.spike_factor": None, "stages": []}))
    assert [row["lr"] for row in rows(run)[2:]] == pytest.approx([9e-4, 6e-4, 3e-4])
    assert rows(run)[-1]["tokens"] == 5 * 7 * 13
    assert read_manifest(run / "checkpoint/step-5").config.training.spike_factor is None


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"training.seed": 0}, "training.seed is 0, and was 3"),
        ({"model.name": "qwen3"}, 'model.name is "qwen3", and was "llama"'),
        ({"validation.dataset": __file__}, "validation.fraction is 0.0, and was 0.1"),
        ({"model.n_kv_heads": 8}, "does not divide model.n_heads = 4"),
    ],
)
def test_a_key_that_does_not_fit_the_checkpoints_is_refused_by_name(run, keys, expected):
    error = train_or_error(only(run, keys))
    assert isinstance(error, UserError) and expected in str(error)


def test_a_run_keeps_its_shape_when_its_flavour_changes(runs, run, monkeypatch):
    monkeypatch.setitem(FLAVORS, "debugmodel", replace(FLAVORS["debugmodel"], rope_theta=5.0))
    train(small(run, data__dataset=str(runs / "text.txt"), **KEYS))
    assert curve(run) == curve(runs / "whole")


def test_torchtitans_defaults_count_as_set(run):
    """Its file means the same in each release, so its 10,000 steps stand although the checkpoint's run had four."""
    config = load_config(overrides={"model.name": "llama3"})
    taken = saved_values(config, read_manifest(run / "checkpoint/step-2").config)
    assert taken["training.seed"] == 3
    assert not {"training.tokens", "lr_scheduler.warmup_fraction", "lr_scheduler.decay_steps"} & set(taken)

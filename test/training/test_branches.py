"""`checkpoint.branch_from` starts a new run from another's checkpoint."""

import os

import pytest
from support.checkpoints import stopped
from support.runs import contents, curve, logged, rows, small, train_or_error, write_text

from torchtrain import train


@pytest.mark.slow
def test_a_branch_on_another_mesh_equals_the_run_that_had_its_change_from_the_start(ranks, tmp_path):
    other = str(write_text(tmp_path / "better.txt", seed=4))
    plateau = {"lr_scheduler__decay_steps": 0, "checkpoint__interval": 4, "training__steps": 20}
    cooldown = {"lr_scheduler__decay_steps": 4, "training__steps": 10}
    cooldown["stages"] = [{"from_step": 7, "dataset": other, "global_batch_size": 5}]
    train(small(tmp_path / "whole", **cooldown))
    stopped(small(tmp_path / "trunk", **plateau), 6)
    before = contents(tmp_path / "trunk")
    keys = cooldown | {"checkpoint__branch_from": str(tmp_path / "trunk/checkpoint/step-4")}
    ranks(4)(stopped, small(tmp_path / "branch", parallelism__tensor_parallel_degree=2, **keys), 4)
    assert contents(tmp_path / "trunk") == before
    os.rename(tmp_path / "trunk", tmp_path / "moved")  # a branch that has saved stands alone
    train(small(tmp_path / "branch", **keys))
    assert curve(tmp_path / "branch") == [pytest.approx(row, abs=1e-5) for row in curve(tmp_path / "whole")[4:]]
    assert rows(tmp_path / "branch")[0]["run"] != rows(tmp_path / "moved")[0]["run"]


def test_what_a_branch_may_and_may_not_be(tmp_path):
    train(small(tmp_path / "trunk", training__steps=2))
    keys = {"checkpoint__branch_from": str(tmp_path / "trunk"), "training__steps": 3}
    for change, expected in [
        ({"training__steps": 2}, "is at step 2, and a branch goes on from there"),
        ({"model__n_layers": 1}, "model.n_layers is 1, and was 2"),
        ({"checkpoint__branch_from": str(tmp_path)}, "has no checkpoint"),
        ({"job__dump_folder": str(tmp_path / "trunk")}, "its own job.dump_folder"),
        ({"checkpoint__branch_from": f"{tmp_path}/branch@best"}, "its own job.dump_folder"),
    ]:
        assert expected in str(train_or_error(small(tmp_path / "branch", **keys | change)))
    _, log = logged(train, small(tmp_path / "branch", model__rope_scaling=True, **keys))
    assert "branched from" in log and [row["step"] for row in rows(tmp_path / "branch")] == [3]
    assert "changed since that checkpoint: model.rope_scaling is" in log


def test_a_branch_validates_at_its_start(tmp_path):
    keys = {"validation__fraction": 0.1, "validation__at_start": True, "model__n_layers": 1}
    train(small(tmp_path / "trunk", training__steps=2, **keys))
    train(small(tmp_path / "branch", training__steps=3, checkpoint__branch_from=str(tmp_path / "trunk"), **keys))
    first, _ = rows(tmp_path / "branch")
    assert (first["step"], first["val_loss"]) == (2, rows(tmp_path / "trunk")[-1]["val_loss"])

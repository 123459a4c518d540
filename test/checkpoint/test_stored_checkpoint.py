"""A run that a release left keeps opening. Never rewrite test/stored/: a new format gets a new folder beside it."""

import shutil

import pytest
from support.runs import ROOT, curve, logged

from torchtrain import load_config, train


def test_a_version_1_config_and_checkpoint_resume_on_the_curve_that_they_began(tmp_path, monkeypatch):
    stored = ROOT / "test/stored/checkpoint-v1"  # six steps on dp 2, of which only step 3's checkpoint was kept
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "run"))
    result, log = logged(train, load_config("config.toml"))
    assert result.finished and "resumed from checkpoint/step-3" in log and "step: 4" in log
    assert curve(".") == [pytest.approx(row, abs=1e-5) for row in curve(stored)]

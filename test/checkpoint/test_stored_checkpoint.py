"""A run that a release left keeps opening. Never rewrite test/stored/: a new format gets a new folder beside it."""

import shutil

import pytest
from support.runs import ROOT, curve, logged

from torchtrain import load_config, train


@pytest.mark.parametrize("version", [1, 2])  # the second has Muon, stages, z-loss and a spike level
def test_a_stored_config_and_checkpoint_resume_on_the_curve_that_they_began(version, tmp_path, monkeypatch):
    stored = ROOT / f"test/stored/checkpoint-v{version}"  # six steps on dp 2; only step 3's checkpoint was kept
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "run"))
    config = load_config("config.toml")
    assert config.job.config_version == version
    result, log = logged(train, config)
    assert result.finished and "resumed from checkpoint/step-3" in log and "step: 4" in log
    assert curve(".") == [pytest.approx(row, abs=1e-5) for row in curve(stored)]

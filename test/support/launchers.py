"""What the launchers' tests share: the programs that they need, and a run that goes on until they stop it."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from support.runs import PATH, curve, small
from torchtrain import train

# .ci/install-launchers puts SkyPilot and TorchX here, as their pins conflict with other packages'.
TOOLS = Path(os.environ.get("TORCHTRAIN_LAUNCHER_TOOLS") or Path(sys.prefix, "launcher-tools"))
SYSTEM_PATH = f"{PATH}:/usr/sbin"


def missing(what):
    reason = f"needs {what}; see .ci/install-launchers"
    (pytest.fail if os.environ.get("TORCHTRAIN_REQUIRE_LAUNCHERS") == "1" else pytest.skip)(reason)


def need(*programs, root=False):
    if root and os.geteuid() != 0:
        missing("root")
    for program in programs:
        if not shutil.which(program, path=SYSTEM_PATH):
            missing(program)


def until(condition, explain=lambda: "", timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain:\n{explain()}"
        time.sleep(0.05)
    return value


def endless(folder, **keys):
    """A config whose first steps are those of a shorter run, and whose rate is too low to amplify rounding."""
    schedule = {"lr_scheduler__decay_type": "constant", "lr_scheduler__warmup_steps": 2, "optimizer__lr": 3e-4}
    return small(folder, **schedule | {"training__steps": 10**6, "metrics__log_freq": 1} | keys)


def assert_curve_of_one_process(folder, scratch):
    """The `endless` run in `folder` has each step once, with the figures of an unbroken run in this process."""
    keys = ["step", "loss", "tokens"]
    rows = curve(folder, keys)
    train(endless(scratch, training__steps=rows[-1]["step"], checkpoint__enable=False))
    assert rows == [pytest.approx(row, abs=1e-4) for row in curve(scratch, keys)]

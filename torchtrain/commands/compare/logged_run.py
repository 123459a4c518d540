"""A run as its dump folder describes it. It may be training, and so in the middle of writing a row."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from torchtrain.config import JobConfig, load_config
from torchtrain.errors import UserError
from torchtrain.metrics.jsonl import METRICS
from torchtrain.metrics.status import Status, read_status

_ABSENT = np.inf  # JSON cannot hold this, so it marks a row that lacks a metric. A null becomes NaN


@dataclass(frozen=True)
class LoggedRun:
    folder: Path
    config: JobConfig
    status: Status
    steps: np.ndarray  # of each row
    columns: dict[str, np.ndarray]

    @property
    def step(self) -> int:
        return int(self.steps[-1]) if len(self.steps) else 0

    @property
    def state(self) -> str:
        training = self.config.training
        stated = training.steps if training.length_key == "training.steps" else None
        total = self.status.steps or stated
        if self.status.diverged:
            return "diverged"
        if total is None:
            return "unknown"
        return "finished" if self.step >= total else "unfinished"

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps that logged it, and its values. One that was not finite is NaN."""
        is_logged = self.columns[metric] != _ABSENT
        return self.steps[is_logged], self.columns[metric][is_logged]

    def has(self, metric: str) -> bool:
        return bool((self.columns[metric] != _ABSENT).any())


def find_runs(names: Sequence[str | Path]) -> list[Path]:
    """Each folder's own run, and those up to two levels inside it, where `outputs` has a sweep's. Each counts once."""
    folders: dict[str, Path] = {}
    for name in names:
        place = Path(name).expanduser()
        found = list(filter(is_run, [place, *sorted(place.glob("*")), *sorted(place.glob("*/*"))]))
        if not found:
            fault = f"has no {METRICS} and config.toml" if os.path.isdir(place) else "is not a folder"
            raise UserError(f"{name} {fault}. Name the dump folder of a run that has begun, or a folder of those.")
        for folder in found:
            folders.setdefault(os.path.realpath(folder), folder)
    return list(folders.values())


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / METRICS) and os.path.isfile(folder / "config.toml")


def read_run(folder: Path, metrics: Collection[str] = ()) -> LoggedRun:
    """Only `metrics` are decoded, which on a long run is several times faster than decoding whole rows."""
    names = {f"column_{i}": metric for i, metric in enumerate({*metrics} - {"step"})}
    fields: list[Any] = [("step", int), *((name, float | None, _ABSENT) for name in names)]
    decode = msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False)).decode
    rows: list[Any] = []
    try:
        with (folder / METRICS).open("rb", buffering=1 << 20) as file:
            for line in file:
                try:
                    rows.append(decode(line))
                except (msgspec.DecodeError, ValueError, RecursionError):  # half a row
                    continue
    except OSError as error:
        raise UserError(f"cannot read {folder / METRICS}: {error.strerror}.") from None
    steps = np.array([row.step for row in rows], np.float64)
    columns = {metric: np.array(list(map(attrgetter(name), rows)), float) for name, metric in names.items()}
    return LoggedRun(folder, load_config(folder / "config.toml"), read_status(folder), steps, columns | {"step": steps})


def metric_names(folder: Path) -> set[str]:
    """For a message, so the first rows will do."""
    names: set[str] = set()
    with (folder / METRICS).open("rb") as file:
        for line in file.readlines(1 << 20):
            with suppress(ValueError, AttributeError, RecursionError):
                names.update(json.loads(line).keys())
    return names - {"run"}

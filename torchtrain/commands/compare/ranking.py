"""Runs in the order of one metric, each with the settings that set it apart."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from torchtrain.commands.compare.logged_run import LoggedRun, find_runs, metric_names, read_run
from torchtrain.config import JobConfig
from torchtrain.errors import UserError, printable

_X_METRICS = {"step": [], "tokens": ["tokens"], "time": ["step_seconds"]}
_HIGHER_IS_BETTER = re.compile(r"^(mfu|wps|tokens_per_s)$|(^|[_/])(acc|accuracy|f1|margin|reward|score)($|[_/])")
# With another value for one of these, a loss may be of other text, or of other tokens of the same text.
_DECIDE_WHAT_IS_MEASURED = ("tokenizer.", "validation.dataset", "validation.fraction", "validation.steps")


@dataclass(frozen=True)
class Entry:
    run: LoggedRun
    settings: dict[str, Any]  # those that differ between the runs. None is unset
    last: float | None
    best: float | None
    best_step: int | None


@dataclass(frozen=True)
class Ranking:
    metric: str
    entries: list[Entry]  # best first

    @property
    def keys(self) -> list[str]:
        return list(self.entries[0].settings)

    def to_json(self) -> str:
        objects = [
            {"run": str(entry.run.folder), "settings": entry.settings, "step": entry.run.step}
            | {"last": entry.last, "best": entry.best, "state": entry.run.state}
            for entry in self.entries
        ]
        return json.dumps(objects, indent=1)

    def table(self) -> str:
        best = "highest" if higher_is_better(self.metric) else "lowest"
        headers = ["run", "state", "step", f"last {self.metric}", best, "at step", *self.keys]
        lines = []
        for entry, name in zip(self.entries, self.names(), strict=True):
            numbers = ["-" if x is None else _rounded(x) for x in (entry.last, entry.best)]
            best_step = "-" if entry.best_step is None else entry.best_step
            settings = [shown(value) for value in entry.settings.values()]
            lines.append([name, entry.run.state, entry.run.step, *numbers, best_step, *settings])
        alignment = ["left"] * 2 + ["right"] * 4 + ["left"] * len(self.keys)
        return tabulate(lines, [one_line(header) for header in headers], disable_numparse=True, colalign=alignment)

    def names(self) -> list[str]:
        """The folders' own names, or their paths if two have the same."""
        folders = [entry.run.folder for entry in self.entries]
        are_distinct = len({folder.name for folder in folders} - {""}) == len(folders)
        return [one_line(folder.name if are_distinct else str(folder)) for folder in folders]

    def caveat(self) -> str | None:
        keys = [key for key in self.keys if key.startswith(_DECIDE_WHAT_IS_MEASURED)]
        if keys and is_loss(self.metric):
            return f"these runs differ in {', '.join(keys)}, so their losses may not be of the same tokens"
        return None


def rank_runs(names: Sequence[str | Path], metric: str | None = None, x: str = "step") -> Ranking:
    """`x` is what the curves are to be drawn against."""
    wanted = [metric] if metric else ["val_loss", "loss"]
    runs = [read_run(folder, [*wanted, *_X_METRICS[x]]) for folder in find_runs(names)]
    if not metric:
        # A run that diverged before its first validation should not change how the others are judged.
        deciding = [run for run in runs if run.step and run.state != "diverged"]
        metric = "val_loss" if deciding and all(run.has("val_loss") for run in deciding) else "loss"
    elif not any(run.has(metric) for run in runs):
        known = sorted({name for run in runs for name in metric_names(run.folder)})
        raise UserError(f"--metric {metric}: none of these runs has logged it. They have {', '.join(known) or 'none'}.")

    entries = [_entry(run, settings, metric) for run, settings in zip(runs, _differing(runs), strict=True)]
    sign = -1 if higher_is_better(metric) else 1
    return Ranking(metric, sorted(entries, key=lambda entry: math.inf if entry.best is None else sign * entry.best))


def higher_is_better(metric: str) -> bool:
    return bool(_HIGHER_IS_BETTER.search(metric)) and not is_loss(metric)


def is_loss(metric: str) -> bool:
    return metric.partition("/")[0].endswith(("loss", "perplexity"))


def settings_of(config: JobConfig, *, only_given: bool = False) -> dict[str, Any]:
    """By `section.key`, down to the keys in `[extra]`."""
    return _flat(config.model_dump(exclude_none=True, exclude_unset=only_given))


def shown(value: Any, width: int = 60) -> str:
    """A setting, on one line. A long one loses its middle, since paths differ at their ends."""
    if value is None:
        return "unset"
    text = one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if len(text) <= width else f"{text[: width // 3]}...{text[-(width * 2 // 3 - 3) :]}"


def one_line(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a folder's name need not be UTF-8
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _entry(run: LoggedRun, settings: dict[str, Any], metric: str) -> Entry:
    steps, values = run.series(metric)
    if np.isnan(values).all():
        return Entry(run, settings, None, None, None)
    best = np.nanargmax(values) if higher_is_better(metric) else np.nanargmin(values)
    last = None if run.state == "diverged" or np.isnan(values[-1]) else float(values[-1])
    return Entry(run, settings, last, float(values[best]), int(steps[best]))


def _differing(runs: list[LoggedRun]) -> list[dict[str, Any]]:
    settings = [settings_of(run.config) for run in runs]
    every_key = dict.fromkeys(key for each in settings for key in each if key != "job.dump_folder")
    keys = [key for key in every_key if any(each.get(key) != settings[0].get(key) for each in settings)]
    return [{key: each.get(key) for key in keys} for each in settings]


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in table.items():
        values |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return values


def _rounded(number: float) -> str:
    return f"{number:.4f}" if 0.01 <= abs(number) < 1000 else f"{number:.6g}"

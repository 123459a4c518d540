"""The runs' curves, and for a sweep over a number, each run's best value against that number."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from torchtrain.commands.compare.logged_run import LoggedRun
from torchtrain.commands.compare.ranking import Entry, Ranking, higher_is_better, is_loss, one_line, shown
from torchtrain.config.keys import KEYS
from torchtrain.errors import UserError
from torchtrain.files import replace_bytes

_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "svg.fonttype": "none",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "savefig.bbox": "tight",
    "savefig.dpi": 150,
}
_DASHES, _DOTS = ["-", "--", ":", "-."], ["o", "s", "^", "v"]
_MOST_DOTS = 15  # a curve of more points is only a line
_COLOURS = [f"C{i}" for i in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # C7 is grey
_GREY: dict[str, Any] = {"color": "0.8", "linewidth": 0.7, "zorder": 1}
_MOST_LABELS, _MOST_POINTS = 16, 400
_MOST_KEYS = 4  # runs that differ in more are no sweep, and go by their names
_MARKS: dict[str, dict[str, Any]] = {
    "new stage": {"marker": "D", "markerfacecolor": "white", "markersize": 7, "markeredgewidth": 1.5},
    "restart": {"marker": ">", "markerfacecolor": "white", "markersize": 8, "markeredgewidth": 1.5},
    "diverged": {"marker": "x", "markersize": 8, "markeredgewidth": 2},
}
_X_LABELS = {"step": "step", "tokens": "tokens trained on", "time": "training time"}
_SECONDS = {"h": 3600, "min": 60, "s": 1}

Style = dict[str, Any]


def draw(ranking: Ranking, x: str, out: Path) -> None:
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        key = _swept_number(ranking) if len(ranking.keys) <= _MOST_KEYS else None
        figure = Figure(figsize=(11, 4.2) if key else (7, 4.2), layout="constrained")
        panels = figure.subplots(1, 2, width_ratios=[3, 2]) if key else [figure.subplots()]
        styles = _styles(ranking, key)
        marks = _draw_curves(panels[0], ranking, x, styles)
        if key:
            _draw_against(panels[1], ranking, key)
        _add_legend(figure, ranking, styles, marks)
        image = io.BytesIO()
        figure.savefig(image, format=out.suffix[1:].lower())
    try:
        replace_bytes(out, image.getvalue())
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}. Give --out another file.") from None


def _draw_curves(axes: Axes, ranking: Ranking, x: str, styles: list[Style]) -> set[str]:
    """Returns the kinds of marks that it drew."""
    runs = [entry.run for entry in ranking.entries]
    scales = [_x_scale(run, x) for run in runs]
    label, unit = _X_LABELS[x], 1
    if x == "time":
        longest = max(positions[-1] for _, positions in scales)
        name = next((name for name, seconds in _SECONDS.items() if longest >= 3 * seconds), "s")
        label, unit = f"{label} ({name})", _SECONDS[name]
    else:
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x == "tokens" else "{x:,.0f}")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))

    curves, marks, widths = [], set(), set()
    for run, (known_steps, positions), style in zip(runs, scales, styles, strict=True):
        steps, values = run.series(ranking.metric)
        is_finite = np.isfinite(values)
        if not is_finite.any():
            continue
        width = math.ceil(is_finite.sum() / _MOST_POINTS)
        steps, values, highest = _binned(steps[is_finite], values[is_finite], width)
        places = np.interp(steps, known_steps, positions) / unit
        dots: Style = {"marker": "o" if len(values) <= _MOST_DOTS else "", "markersize": 3}
        axes.plot(places, values, **dots | style)
        if width > 1 and len(runs) <= 4:  # so that a spike shows, which a mean would hide
            axes.fill_between(places, values, highest, color=style["color"], alpha=0.15, linewidth=0)
        for kind, at in _marked_steps(run).items():
            if at and style is not _GREY:
                points = np.interp(at, known_steps, positions) / unit, np.interp(at, steps, values)
                axes.plot(*points, linestyle="", color=style["color"], zorder=4, label=kind, **_MARKS[kind])
                marks.add(kind)
        curves.append(values)
        widths.add(width)
    mean = f" (means of up to {max(widths)} rows)" if widths - {1} else ""
    axes.set(xlabel=label, ylabel=one_line(ranking.metric) + mean)
    if curves:
        _scale_y(axes, curves, ranking.metric)
    for line in axes.lines:
        if line.get_label() == "diverged":  # most likely far above the picture
            line.set(ydata=np.clip(line.get_ydata(), *axes.get_ylim()), clip_on=False)
    return marks


def _x_scale(run: LoggedRun, x: str) -> tuple[np.ndarray, np.ndarray]:
    """Some of the run's steps, and where each lies on the axis."""
    steps, values = run.series({"step": "step", "tokens": "tokens", "time": "step_seconds"}[x])
    if not len(steps):
        return np.zeros(1), np.zeros(1)
    if x == "time":  # a row has the mean time of the steps since the row before
        values = np.nancumsum(values * np.diff(steps, prepend=steps[0] - 1))
    if steps[0] == 1:  # validation.at_start has a row before that
        return np.append(0, steps), np.append(0, values)
    return steps, values


def _binned(steps: np.ndarray, values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean step, the mean value and the highest value of every `width` rows."""
    starts = np.arange(0, len(steps), width)
    sizes = np.diff(starts, append=len(steps))
    means = [np.add.reduceat(each, starts) / sizes for each in (steps, values)]
    return means[0], means[1], np.maximum.reduceat(values, starts)


def _marked_steps(run: LoggedRun) -> dict[str, list[int]]:
    return {
        "new stage": [stage.from_step for stage in run.config.stages if 1 < stage.from_step <= run.step],
        "restart": run.status.restarts,
        "diverged": [run.step] if run.state == "diverged" else [],
    }


def _scale_y(axes: Axes, curves: list[np.ndarray], metric: str) -> None:
    """Neither a loss's first plunge nor a run that blew up may flatten the part in which the runs differ."""
    bottom, top = min(curve.min() for curve in curves), max(curve.max() for curve in curves)
    if is_loss(metric):
        sound = [curve for curve in curves if curve[-1] <= 1.5 * curve[0]] or curves
        top = max(curve[len(curve) // 25 :].max() for curve in sound)
    if bottom > 0 and top > 30 * bottom:
        axes.set(yscale="log", ylim=(bottom / 1.2, top * 1.2))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
        if top < 1000 * bottom:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    elif top > bottom:
        margin = (top - bottom) / 20
        axes.set_ylim(bottom - margin, top + margin)


def _swept_number(ranking: Ranking) -> str | None:
    """The numeric key with the most values, if some runs differ in it alone. Of equals, the rate."""
    counts = {}
    for key in ranking.keys:
        values = [entry.settings[key] for entry in ranking.entries]
        are_numbers = all(type(value) in (int, float) for value in values)
        if are_numbers and len({_others(entry, key) for entry in ranking.entries}) < len(values):
            counts[key] = len(set(values))
    return max(counts, key=lambda key: (key != "training.seed", counts[key], key == "optimizer.lr"), default=None)


def _groups(ranking: Ranking, key: str) -> list[list[int]]:
    """The places of the runs that differ in `key` alone, the group of the best run first."""
    groups: dict[str, list[int]] = {}
    for i, entry in enumerate(ranking.entries):
        groups.setdefault(_others(entry, key), []).append(i)
    return list(groups.values())


def _styles(ranking: Ranking, key: str | None) -> list[Style]:
    """A colour means the same in both panels. A small grid has a dash for each value of `key`; a large one is grey
    but for each group's best run."""
    entries, groups = ranking.entries, _groups(ranking, key) if key else []
    values = sorted({entry.settings[key] for entry in entries}) if key else []
    is_small_grid = len(groups) > 1 and len(values) <= len(_DASHES) and len(entries) <= _MOST_LABELS
    if len(groups) <= 1:
        groups = [[i] for i in range(len(entries))]
    styles = [_GREY] * len(entries)
    for place, (group, colour) in enumerate(zip(groups, _COLOURS, strict=False)):
        for i in group if is_small_grid else group[:1]:
            kind = values.index(entries[i].settings[key]) if key and is_small_grid else 0
            styles[i] = {"color": colour, "linestyle": _DASHES[kind], "linewidth": 1.4, "zorder": 3 - place / 10}
            if len(entries[i].run.series(ranking.metric)[0]) <= _MOST_DOTS:  # a single point shows no dashes
                styles[i] |= {"marker": _DOTS[kind], "markersize": 5}
    return styles


def _draw_against(axes: Axes, ranking: Ranking, key: str) -> None:
    entries, groups = ranking.entries, _groups(ranking, key)
    for group, colour in zip(groups, _COLOURS if len(groups) > 1 else ["0.3"], strict=False):
        sound = [entries[i] for i in group if entries[i].best is not None and entries[i].run.state != "diverged"]
        points: list[Any] = sorted((entry.settings[key], entry.best) for entry in sound)
        label = _label(entries[group[0]], but=key)
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=colour, label=label)
        diverged = [entries[i].settings[key] for i in group if entries[i].run.state == "diverged"]
        at_top: Style = {"transform": axes.get_xaxis_transform(), "clip_on": False, "color": colour}
        if diverged:
            axes.plot(diverged, [1] * len(diverged), linestyle="", **at_top, **_MARKS["diverged"])
    if len(groups) > 1:
        lines = [line for line in axes.lines if line.get_marker() == "o"]
        labels = [str(line.get_label()) for line in lines]
        columns = max(1, 55 // (max(map(len, labels)) + 8))
        axes.legend(lines, labels, ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1.02))
    values = sorted({entry.settings[key] for entry in entries})
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
    ticks = values[:: math.ceil(len(values) / 6)]
    axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    best = "highest" if higher_is_better(ranking.metric) else "lowest"
    axes.set(xlabel=one_line(key), ylabel=f"{best} {one_line(ranking.metric)}")


def _add_legend(figure: Figure, ranking: Ranking, styles: list[Style], marks: Iterable[str]) -> None:
    labels = [_label(entry) for entry in ranking.entries]
    if len(ranking.keys) > _MOST_KEYS or not ranking.keys:
        labels = ranking.names()
    counts, items = Counter(labels), []
    for entry, name, label, style in zip(ranking.entries, ranking.names(), labels, styles, strict=True):
        if style is not _GREY:
            text = label if counts[label] == 1 else f"{name}: {label}"
            items.append((Line2D([], [], **style), f"{text} (diverged)" if entry.run.state == "diverged" else text))
    if len(items) < len(labels):
        items.append((Line2D([], [], **_GREY), f"{len(labels) - len(items)} more"))
    items += [(Line2D([], [], linestyle="", color="0.3", **_MARKS[kind]), kind) for kind in _MARKS if kind in marks]
    handles, texts = zip(*items, strict=True)
    columns = max(1, min(4, int(figure.get_figwidth() * 13) // (max(map(len, texts)) + 10)))
    figure.legend(handles, texts, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, handlelength=2.6)


def _others(entry: Entry, key: str) -> str:
    return repr(entry.settings | {key: None})


def _label(entry: Entry, but: str | None = None) -> str:
    return ", ".join(f"{_short(key)}={shown(value, 30)}" for key, value in entry.settings.items() if key != but)


def _short(key: str) -> str:
    """Without its section, unless another section has a key of that name."""
    name = key.rpartition(".")[2]
    return name if [other for other in KEYS if other.endswith(f".{name}")] == [key] else one_line(key)

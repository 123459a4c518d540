"""A row of metrics, and the clocks behind its speed and times."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch

from torchtrain.errors import UserError
from torchtrain.metrics.hardware import memory_figures

logger = logging.getLogger(__name__)

T = TypeVar("T")
Row = dict[str, Any]


def joined(row: Row, figures: Mapping[str, Any]) -> Row:
    """A user's figure never replaces one of the trainer's, nor the other way round."""
    if twice := figures.keys() & {"run", *row}:
        raise UserError(f"two metrics are named {min(twice)!r}. Give yours another name.")
    return row | dict(figures)


class Meter:
    def __init__(self, device: torch.device, n_devices: int, peak_tokens_per_s: float | None) -> None:
        self.device, self.n_devices, self.peak_tokens_per_s = device, n_devices, peak_tokens_per_s
        self._total_steps, self._total_seconds, self._total_data_seconds = 0, 0.0, 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last row out of the next."""
        self._steps, self._since, self._data_seconds = 0, time.perf_counter(), 0.0

    def timed_next(self, batches: Iterator[T]) -> T:
        """One step's data."""
        started = time.perf_counter()
        batch = next(batches)
        self._data_seconds += time.perf_counter() - started
        self._steps += 1
        return batch

    def figures(self, tokens_a_step: int) -> Row:
        """Speed and times, averaged since the clock was restarted, and memory."""
        steps, seconds = self._steps, time.perf_counter() - self._since
        self._total_steps += steps
        self._total_seconds += seconds
        self._total_data_seconds += self._data_seconds
        tokens_per_s = steps * tokens_a_step / seconds
        row = {"tokens_per_s": tokens_per_s, "wps": tokens_per_s / self.n_devices}
        row |= {"step_seconds": seconds / steps, "data_seconds": self._data_seconds / steps}
        if self.peak_tokens_per_s:
            row["mfu"] = row["wps"] / self.peak_tokens_per_s
        return row | memory_figures(self.device)

    def log_summary(self) -> None:
        if steps := self._total_steps:
            step, data = self._total_seconds / steps, self._total_data_seconds / steps
            logger.info(f"average iteration time {step:.4f} s, of which data loading {data:.4f} s")
        peaks = [
            f"{name.removesuffix('_gib')} {value:.2f} GiB" if name.endswith("_gib") else f"{name} {value}"
            for tag, value in memory_figures(self.device).items()
            if (name := tag.removeprefix("memory_peak/")) != tag
        ]
        logger.info(f"peak memory of this rank: {', '.join(peaks)}")

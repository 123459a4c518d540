"""Step results and clocks to the rows that are logged."""

import logging
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.checkpoint.manifest import Progress
from torchtrain.errors import TorchtrainError
from torchtrain.metrics.hardware import memory_figures
from torchtrain.metrics.steps import StepFigures, StepResult, read_back

logger = logging.getLogger(__name__)

T = TypeVar("T")
Row = dict[str, Any]


class Meter:
    """Counts steps into `progress`. Their results stay on the device until a row or a checkpoint needs them."""

    def __init__(
        self,
        progress: Progress,
        mesh: DeviceMesh,
        device: torch.device,
        *,
        batch_size: int,
        seq_len: int,
        max_skipped: int,
        peak_tokens_per_s: float | None,
    ) -> None:
        self.progress, self.dp, self.n_devices, self.device = progress, mesh["dp"], mesh.size(), device
        self.batch_size, self.seq_len, self.max_skipped = batch_size, seq_len, max_skipped
        self.peak_tokens_per_s = peak_tokens_per_s
        self._unread: list[StepResult] = []
        self._latest: StepFigures | None = None
        self._total_steps, self._total_seconds, self._total_data_seconds = 0, 0.0, 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last row out of the next."""
        self._since_step, self._since, self._data_seconds = self.progress.step, time.perf_counter(), 0.0

    def timed_next(self, batches: Iterator[T]) -> T:
        started = time.perf_counter()
        batch = next(batches)
        self._data_seconds += time.perf_counter() - started
        return batch

    def add(self, result: StepResult) -> None:
        self.progress.step += 1
        self.progress.samples += self.batch_size
        self._unread.append(result)

    def catch_up(self) -> None:
        """Bring `progress` up to date, and raise on all ranks if too many updates in a row were skipped."""
        progress, unread, self._unread = self.progress, self._unread, []
        for step, figures in enumerate(read_back(unread, self.dp) if unread else [], progress.step - len(unread) + 1):
            self._latest = figures
            progress.tokens += figures.n_targets
            if not figures.skipped:
                progress.skipped_in_a_row = 0
            elif figures.loss_scale > 1:
                logger.info(f"step {step}: skipped, as float16 overflowed at loss scale {figures.loss_scale:g}")
            else:
                progress.skipped_in_a_row += 1
                logger.warning(f"step {step}: skipped, as the gradient is not finite")
            if progress.skipped_in_a_row >= self.max_skipped:
                raise TorchtrainError(
                    f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to step {step} "
                    "(training.max_skipped_steps). Those updates were skipped, and no checkpoint holds them. "
                    "Try a lower optimizer.lr, from an earlier checkpoint.load_step if need be."
                )

    def row(self) -> Row:
        """The latest step's figures, with times averaged since the clock was restarted."""
        self.catch_up()
        figures = self._latest
        assert figures is not None
        steps, seconds = self.progress.step - self._since_step, time.perf_counter() - self._since
        self._total_steps += steps
        self._total_seconds += seconds
        self._total_data_seconds += self._data_seconds
        tokens_per_s = steps * self.batch_size * self.seq_len / seconds
        row = {
            "step": self.progress.step,
            "loss": figures.loss,
            "max_loss": figures.max_loss,
            "grad_norm": figures.grad_norm,
            "lr": figures.lr,
            "loss_scale": figures.loss_scale,
            "tokens": self.progress.tokens,
            "tokens_per_s": tokens_per_s,
            "wps": tokens_per_s / self.n_devices,
            "step_seconds": seconds / steps,
            "data_seconds": self._data_seconds / steps,
        }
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

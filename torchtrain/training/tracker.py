"""Steps' results to rows of metrics. Reading them makes the host wait, so only a row or a checkpoint does."""

import logging
import math

import torch
from torch import Tensor

from torchtrain.errors import TorchtrainError, UserError
from torchtrain.metrics.meter import Row, joined
from torchtrain.training.startup import Run
from torchtrain.training.step import StepResult, read_back

logger = logging.getLogger(__name__)


class Tracker:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._unread: list[tuple[StepResult, dict[str, Tensor]]] = []

    def add(self, result: StepResult) -> None:
        if self.run.config.training.z_loss and "z_loss" not in result.other_sums:
            raise UserError('training.z_loss is set, but the model returns no Losses with "z_loss" in logged.')
        self._unread.append((result, self.run.optimizer.last_update))

    def row(self) -> Row:
        """The latest step's figures, with the peaks and the speed since the last row."""
        progress = self.run.progress
        row = joined({"step": progress.step}, self.catch_up())
        peaks, progress.peaks = progress.peaks, {}
        return joined(row, peaks | self.run.meter.figures())

    def catch_up(self) -> Row:
        """Count the unread steps into the run's progress. Returns the last one's figures."""
        if not self._unread:
            return {}
        progress, (results, updates) = self.run.progress, zip(*self._unread, strict=True)
        self._unread.clear()
        values = iter(torch.stack([x for update in updates for x in update.values()]).tolist())
        for i, row in enumerate(read_back(list(results), self.run.dp)):
            update = {key: next(values) for key in updates[i]}
            self._count(progress.step - len(results) + 1 + i, row, update.pop("spike"))
        return joined(row, update) | {"tokens": progress.tokens}

    def _count(self, step: int, row: Row, spike: float) -> None:
        progress, peaks, limit = self.run.progress, self.run.progress.peaks, self.run.config.training.max_skipped_steps
        progress.tokens += row["tokens"]
        is_finite = math.isfinite(row["grad_norm"])
        peaks["skipped_steps"] = peaks.get("skipped_steps", 0) + (not (is_finite and row["tokens"]) or spike > 0)
        if not row["tokens"]:
            row.update(loss=math.nan, max_loss=math.nan)
            logger.warning(
                f"step {step}: skipped, as its batch has no target. Raise training.seq_len or the batch size"
            )
            return
        if not is_finite and row["loss_scale"] > 1:
            logger.info(f"step {step}: skipped, as float16 overflowed at loss scale {row['loss_scale']:g}")
            return
        for key in ("loss", "grad_norm"):
            highest = peaks.get(f"peak_{key}", -math.inf)
            if not (math.isnan(highest) or row[key] <= highest):  # NaN is higher than any number
                peaks |= {f"peak_{key}": row[key], f"peak_{key}_step": step}
        progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
        if spike:
            logger.warning(
                f"step {step}: skipped, as its gradient norm of {row['grad_norm']:.4g} is {spike:.1f} times the recent "
                f"level. To see its text, run torchtrain data {self.run.config.dump_folder} --step {step}"
            )
        elif not is_finite:
            logger.warning(f"step {step}: skipped, as the gradient is not finite")
        if progress.skipped_in_a_row >= limit:
            raise TorchtrainError(
                f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to step {step} "
                "(training.max_skipped_steps). Those updates were skipped, and no checkpoint holds them. "
                "Try a lower optimizer.lr, from an earlier checkpoint.load_step if need be."
            )

"""Sends each row to the console, and from rank 0 to the files and dashboards."""

import logging
from collections.abc import Callable
from datetime import timedelta

from torchtrain.config import JobConfig
from torchtrain.errors import UserError
from torchtrain.metrics import Row
from torchtrain.metrics.dashboards import TensorBoardOutput, WandbOutput
from torchtrain.metrics.jsonl import JsonlOutput, times_gone_back
from torchtrain.metrics.meter import VALIDATION_KEYS
from torchtrain.runtime.logs import use_colour
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)

_CYAN, _GREEN, _YELLOW, _BLUE, _MAGENTA, _PLAIN = 36, 32, 33, 34, 35, 39
# A model's and a user's own metrics are whatever else a row has.
_OURS = {
    *("step", "loss", "max_loss", "grad_norm", "lr", "loss_scale", "tokens", "skipped_steps", *VALIDATION_KEYS),
    *("tokens_per_s", "wps", "mfu", "step_seconds", "data_seconds"),
    *("peak_loss", "peak_loss_step", "peak_grad_norm", "peak_grad_norm_step"),
}
_OUR_PREFIXES = ("memory_peak/", "memory_current/", "val_loss/", "grad_norm/", "weight_norm/")


class Outputs:
    """Every rank makes the same calls, so that a write which fails on one is an error on all.

    metrics.jsonl is the record, so a run stops if it cannot write that. A dashboard that fails is only dropped.
    """

    def __init__(self, config: JobConfig, run_name: str, first_step: int, peers: Peers) -> None:
        self.config, self.peers, self._task = config, peers, f"write metrics to {config.dump_folder}"
        self._name, self._first_step = run_name, first_step
        self._file: JsonlOutput | None = None
        self._dashboards: list[TensorBoardOutput | WandbOutput] = []
        self._held: list[Row] = []  # written before `open`
        self.is_open = False

    def open(self, *, went_back: bool) -> None:
        """From here on, the files of an earlier start are changed."""
        metrics, folder = self.config.metrics, self.config.dump_folder
        name, first_step = self._name, self._first_step
        with self.peers.together(self._task, patient=True):  # Weights & Biases may ask for a login
            if self.peers.rank == 0:
                if metrics.enable_wandb:
                    self._start_wandb(times_gone_back(folder, name) + int(went_back))
                if metrics.enable_tensorboard:
                    self._dashboards.append(TensorBoardOutput(folder / metrics.save_tb_folder / name, first_step))
                self._file = JsonlOutput(folder, name, first_step, keep_later=went_back)
                for row in self._held:
                    self._record(row)
        self.is_open = True

    def write(self, row: Row, epochs: list[float]) -> None:
        """`epochs` are the passes over each source so far."""
        logger.info(_log_line(row, self.config.training.steps, epochs, use_colour()), extra={"coloured": True})
        if not self.is_open:
            self._held.append(row)
        with self.peers.together(self._task):
            self._record(row)

    def flush(self) -> None:
        """Before a checkpoint, since the steps up to it will not be logged again."""
        with self.peers.together(self._task):
            self._on_dashboards(lambda dashboard: dashboard.flush())
            if self._file:
                self._file.flush()

    def close(self) -> None:
        self._on_dashboards(lambda dashboard: dashboard.close())

    def _start_wandb(self, attempt: int) -> None:
        config = self.config.model_dump(exclude_none=True)
        try:
            self._dashboards.append(WandbOutput(self.config.dump_folder, self._name, self._first_step, config, attempt))
        except UserError:
            raise
        except Exception as error:
            logger.warning(f"{WandbOutput.NAME} did not start, so this run goes on without it: {error!r}")

    def _record(self, row: Row) -> None:
        if self._file:
            self._file.write(row)
        self._on_dashboards(lambda dashboard: dashboard.write(row))

    def _on_dashboards(self, action: Callable[[TensorBoardOutput | WandbOutput], None]) -> None:
        for dashboard in list(self._dashboards):
            try:
                action(dashboard)
            except Exception as error:  # such as W&B's helper process, which a scheduler's TERM also reaches
                logger.warning(f"{dashboard.NAME} failed, so this run logs no more to it: {error!r}")
                self._dashboards.remove(dashboard)


def _log_line(row: Row, last_step: int, epochs: list[float], colour: bool) -> str:
    parts = [(_CYAN, f"step: {row['step']:>{len(str(last_step))}}/{last_step}")]
    if "loss" in row:  # a validation before the first step has a row of its own
        memory = next(value for tag, value in row.items() if tag.startswith("memory_peak/"))
        left = timedelta(seconds=min(round(row["step_seconds"] * (last_step - row["step"])), 10**12))
        mfu = f"  mfu: {row['mfu']:.1%}" if "mfu" in row else ""
        fewest, most = f"{min(epochs):.2f}", f"{max(epochs):.2f}"
        parts += [
            (_GREEN, f"loss: {row['loss']:7.4f}"),
            (_CYAN, f"epoch: {most}" if fewest == most else f"epoch: {fewest}-{most}"),
            (_YELLOW, f"grad_norm: {row['grad_norm']:.4f}  lr: {row['lr']:.4e}"),
            (_BLUE, f"tokens/s: {row['tokens_per_s']:,.0f}{mfu}"),
            (_MAGENTA, f"memory: {memory:.2f} GiB"),
            (_PLAIN, f"iter: {row['step_seconds']:.3f} s  data: {row['data_seconds']:.4f} s  left: {left}"),
        ]
    if "val_loss" in row:
        parts.append((_GREEN, f"val_loss: {row['val_loss']:.4f}"))
    if "val_perplexity" in row:
        parts.append((_GREEN, f"val_perplexity: {row['val_perplexity']:.2f}"))
    for key in ("loss", "grad_norm"):
        if f"peak_{key}" in row and row[f"peak_{key}"] > 2 * row[key]:
            parts.append((_YELLOW, f"peak {key} {row[f'peak_{key}']:.4f} at step {row[f'peak_{key}_step']}"))
    parts += [(_PLAIN, f"{k}: {x:.4g}") for k, x in row.items() if k not in _OURS and not k.startswith(_OUR_PREFIXES)]
    return "  ".join(f"\033[{code}m{text}\033[0m" if colour else text for code, text in parts)

"""Sends each row to the console, and from rank 0 to the files and dashboards."""

import logging
from contextlib import suppress
from datetime import timedelta

from torchtrain.checkpoint.manifest import Progress
from torchtrain.config import JobConfig
from torchtrain.metrics.dashboards import TensorBoardOutput, WandbOutput
from torchtrain.metrics.jsonl import JsonlOutput
from torchtrain.metrics.meter import Row
from torchtrain.runtime.logs import use_colour
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)

_CYAN, _GREEN, _YELLOW, _BLUE, _MAGENTA, _PLAIN = 36, 32, 33, 34, 35, 39
# A model's and a user's own figures are whatever else a row has.
_OURS = ("step", "loss", "max_loss", "grad_norm", "lr", "loss_scale", "tokens", "tokens_per_s", "wps", "mfu")
_OUR_PREFIXES = ("memory_", "step_seconds", "data_seconds", "val_")


class Outputs:
    """Every rank makes the same calls, so that a write which fails on one is an error on all."""

    def __init__(self, job: JobConfig, progress: Progress, peers: Peers, *, went_back: bool) -> None:
        config, folder = job.metrics, job.dump_folder
        self.peers, self.last_step, self._task = peers, job.training.steps, f"write metrics to {folder}"
        self._outputs: list[JsonlOutput | TensorBoardOutput | WandbOutput] = []
        name, first_step = progress.run_name, progress.step + (progress.unwritten_row is None)
        with peers.together(self._task, patient=True):  # Weights & Biases may ask for a login
            if peers.rank == 0:
                if config.enable_wandb:
                    self._outputs.append(WandbOutput(folder, name, first_step, job.model_dump(exclude_none=True)))
                if config.enable_tensorboard:
                    self._outputs.append(TensorBoardOutput(folder / config.save_tb_folder / name, first_step))
                self._outputs.append(JsonlOutput(folder, name, first_step, keep_later=went_back))

    def write(self, row: Row) -> None:
        logger.info(_log_line(row, self.last_step, use_colour()))
        with self.peers.together(self._task):
            for output in self._outputs:
                output.write(row)

    def flush(self) -> None:
        """Before a checkpoint, since the steps up to it will not be logged again."""
        with self.peers.together(self._task):
            for output in self._outputs:
                output.flush()

    def close(self) -> None:
        for output in self._outputs:
            with suppress(OSError):  # the last flush has reported it
                output.close()


def _log_line(row: Row, last_step: int, colour: bool) -> str:
    memory = next(value for tag, value in row.items() if tag.startswith("memory_peak/"))
    left = timedelta(seconds=round(row["step_seconds"] * (last_step - row["step"])))
    parts = [
        (_CYAN, f"step: {row['step']:>{len(str(last_step))}}"),
        (_GREEN, f"loss: {row['loss']:7.4f}"),
        (_YELLOW, f"grad_norm: {row['grad_norm']:.4f}  lr: {row['lr']:.4e}"),
        (_BLUE, f"tokens/s: {row['tokens_per_s']:,.0f}  mfu: {format(row['mfu'], '.1%') if 'mfu' in row else 'n/a'}"),
        (_MAGENTA, f"memory: {memory:.2f} GiB"),
        (_PLAIN, f"iter: {row['step_seconds']:.3f} s  data: {row['data_seconds']:.4f} s  left: {left}"),
    ]
    if "val_loss" in row:
        parts.append((_GREEN, f"val_loss: {row['val_loss']:.4f}  val_perplexity: {row['val_perplexity']:.2f}"))
    parts += [(_PLAIN, f"{k}: {x:.4g}") for k, x in row.items() if k not in _OURS and not k.startswith(_OUR_PREFIXES)]
    return "  ".join(f"\033[{code}m{text}\033[0m" if colour else text for code, text in parts)

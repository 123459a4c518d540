"""Sends each row to the console, and from rank 0 to the files and dashboards."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtrain.checkpoint.manifest import Progress
from torchtrain.config.schema import MetricsSection
from torchtrain.metrics.console import format_row
from torchtrain.metrics.dashboards import TensorBoardOutput, WandbOutput
from torchtrain.metrics.jsonl import JsonlOutput
from torchtrain.metrics.meter import Row
from torchtrain.runtime.logs import use_colour
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


class Outputs:
    """Every rank makes the same calls, so that a write which fails on one is an error on all."""

    def __init__(
        self,
        config: MetricsSection,
        folder: Path,
        progress: Progress,
        peers: Peers,
        *,
        last_step: int,
        went_back: bool,
        settings: dict[str, Any],
    ) -> None:
        self.peers, self.last_step, self._task = peers, last_step, f"write metrics to {folder}"
        self._outputs: list[JsonlOutput | TensorBoardOutput | WandbOutput] = []
        name, first_step = progress.run_name, progress.step + (progress.unwritten_row is None)
        with peers.together(self._task, patient=True):  # Weights & Biases may ask for a login
            if peers.rank == 0:
                if config.enable_wandb:
                    self._outputs.append(WandbOutput(folder, name, first_step, settings))
                if config.enable_tensorboard:
                    self._outputs.append(TensorBoardOutput(folder / config.save_tb_folder / name, first_step))
                self._outputs.append(JsonlOutput(folder, name, first_step, keep_later=went_back))

    def write(self, row: Row) -> None:
        logger.info(format_row(row, self.last_step, use_colour()))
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

"""TensorBoard and Weights & Biases. A resumed run continues its curve in both."""

import os
import sys
from pathlib import Path
from typing import Any

from torchtrain.addresses import masked_text
from torchtrain.errors import UserError, import_extra
from torchtrain.metrics import Row

_TAGS = {"loss": "loss_metrics/global_avg_loss", "max_loss": "loss_metrics/global_max_loss"}


def _by_tag(row: Row) -> dict[str, float]:
    return {_TAGS.get(key, key): value for key, value in row.items() if key != "step"}


class TensorBoardOutput:
    NAME = "TensorBoard"

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed job logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def write(self, row: Row) -> None:
        for tag, value in _by_tag(row).items():
            self.writer.add_scalar(tag, value, row["step"])

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WandbOutput:
    NAME = "Weights & Biases"

    def __init__(self, folder: Path, run_name: str, first_step: int, config: dict[str, Any], attempt: int) -> None:
        """W&B ignores steps that it has seen, so a run that has gone back `attempt` times needs another id."""
        run_id = os.environ.get("WANDB_RUN_ID", run_name)
        wandb = import_extra("wandb", "wandb", "metrics.enable_wandb")
        command, sys.argv = sys.argv, list(map(masked_text, sys.argv))  # W&B records it
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "torchtrain"),
                id=f"{run_id}-{attempt + 1}" if attempt else run_id,
                resume="allow" if first_step > 1 else None,
                dir=os.environ.get("WANDB_DIR", folder),
                config=config,
            )
        except wandb.errors.UsageError as error:  # and not an outage, which the run outlives
            raise UserError(f"metrics.enable_wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        finally:
            sys.argv = command

    def write(self, row: Row) -> None:
        self.run.log(_by_tag(row), step=row["step"], commit=True)  # or it would be held until the next row

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.run.finish()

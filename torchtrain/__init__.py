"""Train Llama models from a TOML file, with the same losses on any (dp, tp) mesh."""

import importlib
from typing import TYPE_CHECKING, Any

from torchtrain.config import JobConfig, load_config
from torchtrain.errors import TorchtrainError, UserError

if TYPE_CHECKING:
    from torchtrain.training.batch import Losses
    from torchtrain.training.loop import Run, TrainResult, train

__all__ = ["JobConfig", "Losses", "Run", "TorchtrainError", "TrainResult", "UserError", "load_config", "train"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `torchtrain config` and `--help` should not pay.
    if name in __all__:
        return getattr(importlib.import_module(f"torchtrain.training.{'batch' if name == 'Losses' else 'loop'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

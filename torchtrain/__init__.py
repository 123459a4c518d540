"""Train Llama models from a TOML file, with the same losses on any (dp, tp) mesh."""

from typing import TYPE_CHECKING, Any

from torchtrain.config import JobConfig, load_config
from torchtrain.errors import TorchtrainError, UserError

if TYPE_CHECKING:
    from torchtrain.training.loop import train

__all__ = ["JobConfig", "TorchtrainError", "UserError", "load_config", "train"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `torchtrain config` and `--help` should not pay.
    if name == "train":
        from torchtrain.training.loop import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Other spellings of keys, which files and flags may use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Conversion:
    """A key whose value must be translated too. `convert` raises ValueError for a value that has no translation."""

    type: type
    meaning: str
    convert: Callable[[Any], dict[str, Any]]


def _checkpoint_folder(folder: str) -> dict[str, Any]:
    return {"checkpoint.enable": True, "checkpoint.folder": folder} if folder else {"checkpoint.enable": False}


def _no_pipeline(degree: int) -> dict[str, Any]:
    if degree != 1:
        raise ValueError("torchtrain has no pipeline parallelism. Use 1")
    return {}


# All of these are from March 2024.
RENAMED = {
    "model.tokenizer_path": "tokenizer.path",
    "profiling.profile_every_x_iter": "profiling.interval",
    "profiling.run_profiler": "profiling.enable",
    "profiling.save_traces_folder": "profiling.folder",
    "training.batch_size": "training.micro_batch_size",
    "training.checkpoint_interval": "checkpoint.interval",
    "training.checkpoint_interval_type": "checkpoint.interval_type",
    "training.data_parallel_degree": "parallelism.data_parallel_degree",
    "training.dataset": "data.dataset",
    "training.sequence_parallel_degree": "parallelism.tensor_parallel_degree",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
}
CONVERTED = {
    "training.checkpoint_folder": Conversion(str, '`checkpoint.folder`; "" turns checkpoints off', _checkpoint_folder),
    "training.enable_selective_ac": Conversion(
        bool,
        '`training.activation_checkpoint`: true is "selective", false is "full"',
        lambda selective: {"training.activation_checkpoint": "selective" if selective else "full"},
    ),
    "training.pipeline_parallel_degree": Conversion(int, "nothing; it must be 1", _no_pipeline),
}


def respell(key: str, value: Any) -> dict[str, Any]:
    """What `key = value` says in today's keys."""
    if conversion := CONVERTED.get(key):
        if type(value) is not conversion.type:
            kind = {str: "string", bool: "boolean", int: "integer"}[conversion.type]
            raise ValueError(f"should be a valid {kind}")
        return conversion.convert(value)
    return {RENAMED.get(key, key): value}

"""What may differ between a checkpoint's config and the one that resumes it. Keys not named here change freely."""

import json
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchtrain.checkpoint.manifest import Manifest
from torchtrain.config import JobConfig
from torchtrain.config.keys import KEYS
from torchtrain.config.model import LlamaConfig
from torchtrain.errors import UserError

_HONOURED = [
    *(key for key in KEYS if key.startswith(("optimizer.", "lr_scheduler."))),
    "data.mask_documents",
    "extra",
    "training.global_batch_size",
    "training.max_norm",
    "training.precision",
    "training.steps",
]
# The position in the data is a count of sequences, which means nothing once these change.
_DATA_ORDER = ["training.seq_len", "training.seed", "data.shuffle"]
# These are compared by content, so that files may move. The keys only explain a difference.
_BY_FINGERPRINT = {
    "tokenizer": ["tokenizer.path", "tokenizer.vocab_size"],
    "data": [*(key for key in KEYS if key.startswith("data.") and key not in _HONOURED), "validation.fraction"],
}


def honoured_changes(saved: JobConfig, config: JobConfig) -> list[str]:
    """Changes that alter the curve from here on."""
    # An unset global batch size means the checkpoint's.
    return _differences(saved, config, [key for key in _HONOURED if attrgetter(key)(config) is not None])


def refuse_other_run(
    checkpoint: Path, saved: Manifest, config: JobConfig, shape: LlamaConfig, *, branch: bool = False
) -> None:
    """Refuse another model, or another order of the data."""
    problems = _differences(saved.config, config, _DATA_ORDER)
    if config.model.init_from is not None:
        problems += _differences(saved.config, config, ["model.init_from"])
    sizes = [name for name in vars(shape) if name not in ("depth_init", "n_kv_heads")] + ["kv_heads"]
    if branch:
        sizes.remove("rope_scaling")
    for size in sizes:
        key = "model.n_kv_heads" if size == "kv_heads" else f"model.{size}"
        if (before := getattr(saved.shape, size)) != (now := getattr(shape, size)):
            problems.append(_difference(key, before, now))
    if problems:
        raise _refusal(checkpoint, _differences(saved.config, config, ["model.flavor"]) + problems)


def refuse_other_data(checkpoint: Path, saved: Manifest, config: JobConfig, fingerprints: dict[str, str]) -> None:
    for what, keys in _BY_FINGERPRINT.items():
        if (before := saved.fingerprints[what]) != (now := fingerprints[what]):
            same_name = f"{keys[0]} = {_show(attrgetter(keys[0])(config))} has other content than it had"
            problems = _differences(saved.config, config, keys) or [same_name]
            raise _refusal(checkpoint, [*problems, _difference(f"the {what}'s fingerprint", before[:12], now[:12])])


def _differences(saved: JobConfig, config: JobConfig, keys: list[str]) -> list[str]:
    pairs = {key: (attrgetter(key)(saved), attrgetter(key)(config)) for key in keys}
    return [_difference(key, before, now) for key, (before, now) in pairs.items() if before != now]


def _difference(key: str, before: Any, now: Any) -> str:
    return f"{key} is {_show(now)}, and was {_show(before)}"


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=BaseModel.model_dump, ensure_ascii=False)


def _refusal(checkpoint: Path, problems: list[str]) -> UserError:
    return UserError(
        f"cannot resume from {checkpoint}: {'; '.join(problems)}. Change that back, or start a new run in another "
        f'job.dump_folder, where model.init_from = "{checkpoint}" takes these weights along.'
    )

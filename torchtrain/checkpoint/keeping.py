"""Which checkpoints are kept. Each remembers the keys that it was saved under, so lowering one deletes nothing old."""

import math
from typing import Any

from torchtrain.checkpoint.manifest import Manifest
from torchtrain.config.saving import CheckpointSection

Saved = dict[int, Manifest]  # by step, oldest first


def surplus(saved: Saved, rules: CheckpointSection) -> list[int]:
    """The steps to delete."""
    older = list(saved)[: -rules.keep_latest_k] if rules.keep_latest_k else []
    spared = saved_under_more(saved, rules)
    return [step for step in older if step not in spared and not _is_special(saved, step, rules)]


def saved_under_more(saved: Saved, rules: CheckpointSection) -> list[int]:
    """The steps that were saved while `keep_latest_k` was higher than it is now."""
    now = rules.keep_latest_k or math.inf
    return [step for step, manifest in saved.items() if (manifest.config.checkpoint.keep_latest_k or math.inf) > now]


def is_milestone(step: int, rules: CheckpointSection) -> bool:
    return rules.keep_every > 0 and step % rules.keep_every == 0


def would_be_among_best(saved: Saved, row: dict[str, Any], rules: CheckpointSection) -> bool:
    """Whether `keep_best` would keep a checkpoint with this row of metrics."""
    loss = row.get("val_loss")
    if loss is None or not math.isfinite(loss) or row["step"] == 0:
        return False
    return sum(other <= loss for other in _losses(saved, like=row).values()) < rules.keep_best


def best_step(saved: Saved) -> int | None:
    """The step with the lowest loss, on the validation data that the run used last."""
    rows = [row for manifest in saved.values() if (row := _validation(manifest))]
    return next(iter(_losses(saved, like=rows[-1]))) if rows else None


def _is_special(saved: Saved, step: int, rules: CheckpointSection) -> bool:
    then = saved[step].config.checkpoint
    if is_milestone(step, rules) or is_milestone(step, then):
        return True
    row, count = _validation(saved[step]), max(rules.keep_best, then.keep_best)
    return bool(row and count and step in list(_losses(saved, like=row))[:count])


def _losses(saved: Saved, like: dict[str, Any]) -> dict[int, float]:
    """By step, best first. A loss over another number of targets is of other data, and is left out."""
    rows = {step: _validation(manifest) for step, manifest in saved.items()}
    alike = {s: row["val_loss"] for s, row in rows.items() if row and row.get("val_tokens") == like.get("val_tokens")}
    return dict(sorted(alike.items(), key=lambda item: item[1]))


def _validation(manifest: Manifest) -> dict[str, Any] | None:
    """The row of the checkpoint's own step, if that has a validation loss."""
    row = manifest.progress.last_row
    loss = row.get("val_loss")
    return row if row.get("step") == manifest.progress.step and loss is not None and math.isfinite(loss) else None

"""The checkpoint that a user means by a folder. No torch is needed to find it."""

from pathlib import Path

from torchtrain.checkpoint.manifest import MANIFEST
from torchtrain.checkpoint.store import Store
from torchtrain.config import load_config


def checkpoint_at(place: Path) -> Path | None:
    """`place` itself, or the newest of a dump folder or of a folder of checkpoints."""
    if is_checkpoint(place):
        return place
    config = load_config(place / "config.toml" if (place / "config.toml").is_file() else None)
    for store in (Store(place / Path(config.checkpoint.folder).expanduser()), Store(place)):
        if steps := store.steps():
            return store.path(steps[-1])
    return None


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / ".metadata").exists()

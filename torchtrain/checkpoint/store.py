"""The folder of checkpoints. A name changes only by a rename, so `step-N` is complete whenever a job is killed."""

import itertools
import os
import re
import shutil
from pathlib import Path

from torchtrain.errors import TorchtrainError


class Store:
    """Only one rank calls the methods that change the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Where a checkpoint is written before it is published."""
        return self.folder / f".partial-{step}"

    def steps(self) -> list[int]:
        """The published steps, oldest first: by number, since names and file times mislead."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-([1-9]\d*)", name)))

    def publish(self, step: int) -> None:
        if self.path(step).exists():
            raise TorchtrainError(f"{self.path(step)} exists already. Does another job write to {self.folder}?")
        flush(self.partial(step))
        self.partial(step).rename(self.path(step))
        flush(self.folder)

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` (0 keeps all), and whatever a killed job left half written or deleted."""
        for step in self.steps()[:-keep] if keep else []:
            self.path(step).rename(self.folder / f".deleting-{step}")
        for pattern in (".deleting-*", ".partial-*"):
            for debris in self.folder.glob(pattern):
                shutil.rmtree(debris, ignore_errors=True)  # on NFS a reader can hold it; the next prune tries again

    def set_aside(self, step: int, reason: str) -> Path:
        """Take a checkpoint out of the run without deleting it."""
        target = unused_path(self.folder / "set-aside" / f"step-{step}-{reason}")
        target.parent.mkdir(exist_ok=True)
        return self.path(step).rename(target)


def unused_path(path: Path) -> Path:
    """`path`, or the first numbered variant of it that does not exist."""
    variants = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(variant for variant in itertools.chain([path], variants) if not variant.exists())


def flush(path: Path) -> None:
    """Put a file's content, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder, and need not
            raise
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """Write a file so that a kill leaves the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)

"""The folder of checkpoints. A name changes only by a rename, so `step-N` is complete whenever a job is killed.

A mounted bucket renames a folder file by file, if at all. There `step-N` is written in place, and counts only while it
has its manifest, which is the last file to come and the first to go.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from torchtrain.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER
from torchtrain.errors import TorchtrainError
from torchtrain.files import flush, unused_path


class Store:
    """Only one rank calls the methods that change the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.in_place = folder, on_bucket(folder)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Where a checkpoint is written before it is published."""
        return self.path(step) if self.in_place else self.folder / f".partial-{step}"

    def steps(self) -> list[int]:
        """The published steps, oldest first: by number, since names and file times mislead."""
        return [step for step in self._named_steps() if not (self.in_place and self._is_unfinished(step))]

    def publish(self, step: int) -> None:
        if self.in_place:
            return  # writing the manifest did it
        if self.path(step).exists():
            raise TorchtrainError(f"{self.path(step)} exists already. Does another job write to {self.folder}?")
        flush(self.partial(step))
        self.partial(step).rename(self.path(step))
        flush(self.folder)

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` (0 keeps all), and whatever a killed job left half written or deleted."""
        if self.in_place:
            with suppress(OSError):  # the next prune tries again
                self._prune_in_place(keep)
            return
        for step in self.steps()[:-keep] if keep else []:
            self.path(step).rename(self.folder / f".deleting-{step}")
        for pattern in (".deleting-*", ".partial-*"):
            for debris in self.folder.glob(pattern):
                shutil.rmtree(debris, ignore_errors=True)  # on NFS a reader can hold it; the next prune tries again

    def set_aside(self, step: int, reason: str) -> Path:
        """Take a checkpoint out of the run without deleting it."""
        target = unused_path(self.folder / "set-aside" / f"step-{step}-{reason}")
        target.parent.mkdir(exist_ok=True)
        if not self.in_place:
            return self.path(step).rename(target)
        # The manifest goes last here, so that what a kill leaves is found damaged and kept, not deleted as unfinished.
        files = [path.relative_to(self.path(step)) for path in self.path(step).rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda file: file.name == MANIFEST):
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (self.path(step) / file).rename(target / file)
        shutil.rmtree(self.path(step), ignore_errors=True)
        return target

    def _named_steps(self) -> list[int]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-([1-9]\d*)", name)))

    def _is_unfinished(self, step: int) -> bool:
        """A save begins with the tokenizer, which tells our debris from another program's folder of the same name."""
        names = os.listdir(self.path(step)) if self.path(step).is_dir() else []
        return MANIFEST not in names and (TOKENIZER_FOLDER in names or not names)

    def _prune_in_place(self, keep: int) -> None:
        kept = self.steps()[-keep:]
        for step in (step for step in self._named_steps() if step not in kept):
            (self.path(step) / MANIFEST).unlink(missing_ok=True)
            for path in self.path(step).iterdir():
                if path.is_file():  # and the tokenizer's folder last, as it marks the rest as ours
                    path.unlink()
            shutil.rmtree(self.path(step), ignore_errors=True)


def on_bucket(path: Path) -> bool:
    """Whether `path` is on a FUSE mount, as all buckets are. What is safe on a bucket is safe on the others too."""
    path = path.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), "")
    return kind.partition(".")[0] == "fuse"

"""The cache folder, and how processes that may share it divide work without talking to each other.

A result appears by an atomic rename, so whatever is there is complete. Locks only keep work from being done twice. The
system frees those of a process that dies; where a file system has no locks, filelock makes do with marker files.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torchtrain.errors import UserError
from torchtrain.files import replace_text

logger = logging.getLogger(__name__)

# Of the files in the cache. A change in how text becomes tokens needs no new version: see tokens/layout.py.
FORMAT_VERSION = 1
QUIET_WAIT_SECONDS = 60.0

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Cache:
    """The folder, and this process's place among those that were started together."""

    root: Path
    rank: int
    size: int

    def staggered(self, n: int) -> list[int]:
        """range(n), from this rank's share onwards. Ranks that share a disk then find most of the rest done."""
        first = self.rank * n // self.size
        return [*range(first, n), *range(first)]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in the items' order, computed in staggered order."""
        results = {i: function(items[i]) for i in self.staggered(len(items))}
        return [results[i] for i in range(len(items))]


@contextmanager
def open_cache(configured: str | None, rank: int, size: int) -> Iterator[Cache]:
    """An OSError in the block is taken for the cache's, since the readers report their own."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torchtrain"
    folder = Path(configured or os.environ.get("TORCHTRAIN_CACHE") or default).expanduser().absolute()
    try:
        yield Cache(folder / f"v{FORMAT_VERSION}", rank, size)
    except OSError as error:
        raise UserError(
            f"cannot use the token cache in {folder}: {error.strerror or error}. Set data.cache_folder to another."
        ) from None


def key_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def recall(path: Path) -> Any:
    """The JSON value at `path`. None if the file is missing or damaged, so that it is made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


@contextmanager
def claim(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold the lock for making `path`. Gives False, without `wait`, if another process has it."""
    import filelock  # a warm start takes no lock, and need not pay for the import

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=QUIET_WAIT_SECONDS if wait else 0)
    except filelock.Timeout:
        if wait:
            # A marker file outlives a job that was killed on another host.
            logger.warning("Waiting for the process that holds %s. If no other is running, delete it.", lock.lock_file)
            lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()  # which does nothing if it is not held


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON value at `path`, computed by whichever process comes first."""
    if (value := recall(path)) is None:
        with claim(path, wait=True):
            if (value := recall(path)) is None:
                value = compute()
                replace_text(path, json.dumps(value))
    return value

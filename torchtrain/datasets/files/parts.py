"""A source's files in parts: the unit in which they are identified by content, tokenised and cached."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from torchtrain.datasets.cache import Cache, key_of, remembered
from torchtrain.datasets.files.sources import DataFile, Source
from torchtrain.datasets.progress_bar import ProgressBar
from torchtrain.errors import UserError

PART_BYTES = 256 << 20
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems


class Part(NamedTuple):
    files: list[DataFile]
    content: str  # a key for the files' bytes and formats, wherever they lie

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def find_parts(source: Source, cache: Cache) -> list[Part]:
    """Files are hashed once, and again whenever their size, inode or either time stamp is another."""

    def identify(files: list[DataFile]) -> Part:
        digest = partial(_digest, files, progress)
        # A file that was written just now could be written again without its time stamps moving.
        is_fresh = any(abs(time.time_ns() - file.changed_ns) < _CLOCK_TICK_NS for file in files)
        return Part(files, digest() if is_fresh else remembered(cache.root / "files" / f"{key_of(files)}.json", digest))

    total = sum(file.size for file in source.files)
    with closing(ProgressBar(f"Checking {source.name}", total, cache.rank)) as progress:
        return cache.map(identify, list(_groups(source)))


def check_unchanged(files: Sequence[DataFile]) -> None:
    for file in files:
        if DataFile.at(file.path, file.format) != file:
            raise UserError(f"{file.path} changed while it was being read. Run again when it is complete.")


def _groups(source: Source) -> Iterator[list[DataFile]]:
    group: list[DataFile] = []
    total = 0
    for file in source.files:
        if group and (source.holds_tokens or total + file.size > PART_BYTES):  # a token array is a part by itself
            yield group
            group, total = [], 0
        group.append(file)
        total += file.size
    yield group


def _digest(files: list[DataFile], progress: ProgressBar) -> str:
    digests = []
    for file in files:
        digest = hashlib.sha256()
        with file.open() as raw:
            while block := raw.read(min(file.size + 1, 1 << 20)):
                digest.update(block)
                progress.advance(len(block))
        digests.append((file.format, digest.hexdigest()))
    return key_of(digests)

"""Verified reads of files that have no checksums of their own, such as token arrays."""

import hashlib
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchtrain.config.degrees import ceil_div
from torchtrain.datasets.store.shards import Damaged, read_exactly
from torchtrain.files import replace_bytes

_BLOCK_BYTES = 16 << 10
_SCAN_BYTES = 512 * _BLOCK_BYTES
_SCANNING = threading.Lock()  # threads that read ahead would all scan the same file
_UNWRITTEN: dict[Path, bytes] = {}  # the sums that a read-only cache could not take


@dataclass(frozen=True)
class CheckedFile:
    """Bytes `begin` to `end` of a file whose SHA-256 is known.

    They are read whole once, and if the hash is right, each block's CRC-32 is written to `sums`. From then on a read
    costs only its own blocks.
    """

    path: Path | str
    begin: int
    end: int
    sha256: str
    sums: Path

    def read(self, start: int, stop: int) -> bytes:
        """Offsets count from `begin`."""
        first, last = start // _BLOCK_BYTES, ceil_div(stop, _BLOCK_BYTES)
        offset = first * _BLOCK_BYTES
        content = read_exactly(self.path, self.begin + offset, min(self.begin + last * _BLOCK_BYTES, self.end))
        found = block_sums(content)
        if found != self._stored(first, last):
            with _SCANNING:
                if found != self._stored(first, last) and found != self._scan()[4 * first : 4 * last]:
                    raise Damaged(f"{self.path} gives other bytes each time that it is read")
        return content[start - offset : stop - offset]

    def _stored(self, first: int, last: int) -> bytes:
        with suppress(Damaged):
            return _UNWRITTEN.get(self.sums, b"")[4 * first : 4 * last] or read_exactly(self.sums, 4 * first, 4 * last)
        return b""

    def _scan(self) -> bytes:
        digest, sums = hashlib.sha256(), bytearray()
        for chunk in chunks_of(self.path, self.begin, self.end):
            digest.update(chunk)
            sums += block_sums(chunk)
        if digest.hexdigest() != self.sha256:
            raise Damaged(f"{self.path} is damaged or was rewritten: it fails its checksum")
        keep_sums(self.sums, bytes(sums))
        return bytes(sums)


def keep_sums(path: Path, sums: bytes) -> None:
    try:
        replace_bytes(path, sums)
    except OSError:
        _UNWRITTEN[path] = sums


def chunks_of(path: Path | str, begin: int, end: int) -> Iterator[bytes]:
    """Each but the last is a whole number of blocks."""
    return (read_exactly(path, at, min(at + _SCAN_BYTES, end)) for at in range(begin, end, _SCAN_BYTES))


def block_sums(content: bytes) -> bytes:
    blocks = (memoryview(content)[at : at + _BLOCK_BYTES] for at in range(0, len(content), _BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(4, "little") for block in blocks)

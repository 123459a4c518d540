"""One rank's file of a checkpoint. Any one shard in it can be verified without reading the others.

The shards stand one after another, each as `torch.save` writes it. A table follows, with each shard's end and the
CRC-32 of the file up to there. The CRC of the whole file is in the manifest, and so vouches for the table.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from torchtrain.checkpoint.manifest import DamagedCheckpoint

_ENTRY = struct.Struct("<QI")


class _Summing:
    """A file for `torch.save`, which would hide a full disk behind an error about its zip file's offsets."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.crc = file, 0, 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            if not self.error:
                self.size, self.crc = self.size + self.file.write(data), zlib.crc32(data, self.crc)
        except OSError as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_shards(path: Path, shards: Iterable[Tensor]) -> tuple[list[int], dict[str, int]]:
    """Returns where each shard ends, and what the manifest records of the file. Holds one shard at a time."""
    entries = []
    with path.open("wb") as file:
        summing = _Summing(file)
        for shard in shards:
            # torch.save would write all of a view's storage.
            is_view = not shard.is_contiguous() or shard.untyped_storage().nbytes() != shard.nbytes
            torch.save(shard.to("cpu", memory_format=torch.contiguous_format, copy=is_view), summing)  # type: ignore[arg-type]
            if summing.error:
                raise summing.error
            entries.append((summing.size, summing.crc))
        table = b"".join(_ENTRY.pack(*entry) for entry in entries)
        file.write(table)
        file.flush()
        os.fsync(file.fileno())
    facts = {"bytes": summing.size + len(table), "crc32": zlib.crc32(table, summing.crc), "shards": len(entries)}
    return [end for end, _ in entries], facts


class ShardReader:
    """A file with no `shards` among its facts has no table, and the caller must have verified all of it."""

    def __init__(self, path: Path, file: BinaryIO, facts: dict[str, int]) -> None:
        self.path, self.file = path, file
        self.crcs: dict[int, int] | None = None
        if length := facts.get("shards", 0) * _ENTRY.size:
            table = self._bytes(facts["bytes"] - length, length)
            entries = list(_ENTRY.iter_unpack(table))
            self._check(zlib.crc32(table, entries[-1][1]) == facts["crc32"])
            self.crcs = {0: 0} | dict(entries)

    def read(self, start: int, length: int) -> Tensor:
        content = self._bytes(start, length)
        if self.crcs:
            self._check(zlib.crc32(content, self.crcs.get(start, 0)) == self.crcs.get(start + length))
        try:
            shard = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # the checksum is right, so the file was made to be so
            if "DefaultCPUAllocator" in str(error):
                raise
            shard = None
        if not isinstance(shard, Tensor):
            raise DamagedCheckpoint(f"{self.path} holds something that is not a tensor")
        return shard

    def _bytes(self, start: int, length: int) -> bytes:
        self._check(0 <= start <= start + length <= os.fstat(self.file.fileno()).st_size)
        self.file.seek(start)
        return self.file.read(length)

    def _check(self, is_valid: bool) -> None:
        if not is_valid:
            raise DamagedCheckpoint(f"{self.path} does not match its checksum")

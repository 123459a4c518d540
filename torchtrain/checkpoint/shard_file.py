"""One rank's file of a checkpoint. Any one shard in it can be verified without reading the others.

The shards stand one after another, each as `torch.save` writes it. A table follows, with each shard's end and the
CRC-32 of the file up to there. The CRC of the whole file is in the manifest, and so vouches for the table.

A large shard also has marks in the table, which cut its numbers into equal blocks. A rank of another mesh then reads
and verifies only the blocks that it needs.
"""

import io
import os
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchtrain.checkpoint.manifest import DamagedCheckpoint

_ENTRY = np.dtype([("end", "<u8"), ("crc", "<u4")])
_BLOCKS, _WORTH_MARKING = 8, 1 << 14  # bytes


class _Summing:
    """A file for `torch.save`, which would hide a full disk behind an error about its zip file's offsets."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.crc = file, 0, 0
        self.entries: list[tuple[int, int]] = []
        self.error: OSError | None = None
        self.shard_bytes = 0  # of the shard's numbers, which come in one call

    def write(self, data: bytes) -> int:
        try:
            if not self.error:
                self._write(memoryview(data))
        except OSError as error:
            self.error = error
        return len(data)

    def mark(self) -> None:
        self.entries.append((self.size, self.crc))

    def _write(self, data: memoryview) -> None:
        is_marked = len(data) == self.shard_bytes >= _WORTH_MARKING
        edges = [0, *(len(data) * i // _BLOCKS for i in range(_BLOCKS + 1))] if is_marked else [0, len(data)]
        for start, end in pairwise(edges):
            self.size, self.crc = self.size + self.file.write(data[start:end]), zlib.crc32(data[start:end], self.crc)
            if is_marked:
                self.mark()

    def flush(self) -> None:
        pass


def write_shards(path: Path, shards: Iterable[Tensor]) -> tuple[list[int], dict[str, int]]:
    """Returns where each shard ends, and what the manifest records of the file. Holds one shard at a time."""
    ends = []
    with path.open("wb") as file:
        summing = _Summing(file)
        for shard in shards:
            # torch.save would write all of a view's storage.
            is_view = not shard.is_contiguous() or shard.untyped_storage().nbytes() != shard.nbytes
            summing.shard_bytes = shard.nbytes
            torch.save(shard.to("cpu", memory_format=torch.contiguous_format, copy=is_view), summing)  # type: ignore[arg-type]
            if summing.error:
                raise summing.error
            summing.mark()
            ends.append(summing.size)
        table = np.array(summing.entries, _ENTRY).tobytes()
        file.write(table)
        file.flush()
        os.fsync(file.fileno())
    facts = {"bytes": summing.size + len(table), "crc32": zlib.crc32(table, summing.crc), "shards": len(ends)}
    marks = len(summing.entries) - len(ends)
    return ends, facts | ({"marks": marks} if marks else {})


class ShardReader:
    """A file with no `shards` among its facts has no table, and the caller must have verified all of it."""

    def __init__(self, path: Path, file: BinaryIO, facts: dict[str, int]) -> None:
        self.path, self.file = path, file
        length = (facts.get("shards", 0) + facts.get("marks", 0)) * _ENTRY.itemsize
        table = self._bytes(facts["bytes"] - length, length)
        entries = np.frombuffer(bytes(_ENTRY.itemsize) + table, _ENTRY)  # with one for the file's start
        self.ends, self.crcs = entries["end"].astype(np.int64), entries["crc"].copy()
        self._check(not table or zlib.crc32(table, int(self.crcs[-1])) == facts["crc32"])

    def read_rows(self, start: int, length: int, shape: torch.Size, dtype: torch.dtype, rows: range) -> Tensor:
        """Those rows of a shard of this shape and type. Without marks, all of it is read."""
        marks = self.ends[self.ends.searchsorted(start, "right") : self.ends.searchsorted(start + length)]
        if not len(marks) or marks[-1] - marks[0] != shape.numel() * dtype.itemsize:
            return self.read(start, length)[rows.start : rows.stop]
        first, last = (int(marks[0]) + row * shape[1:].numel() * dtype.itemsize for row in (rows.start, rows.stop))
        before, after = int(marks[marks <= first][-1]), int(marks[marks >= last][0])
        numbers = bytearray(memoryview(self._verified(before, after))[first - before : last - before])
        return torch.frombuffer(numbers, dtype=dtype).view(len(rows), *shape[1:])

    def read(self, start: int, length: int) -> Tensor:
        content = self._verified(start, start + length)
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

    def _verified(self, start: int, end: int) -> bytes:
        content = self._bytes(start, end - start)
        if len(self.ends) > 1:
            before, after = map(int, self.crcs.take(self.ends.searchsorted([start, end]), mode="clip"))
            self._check(zlib.crc32(content, before) == after)
        return content

    def _bytes(self, start: int, length: int) -> bytes:
        self._check(0 <= start <= start + length <= os.fstat(self.file.fileno()).st_size)
        self.file.seek(start)
        return self.file.read(length)

    def _check(self, is_valid: bool) -> None:
        if not is_valid:
            raise DamagedCheckpoint(f"{self.path} does not match its checksum")

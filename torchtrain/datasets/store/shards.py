"""A file of tokens, on a disk or in a bucket, of which any stretch is read and verified in one request.

A shard is a header, then blocks of one size, then the boundaries. A block holds BLOCK_TOKENS ids, a bit for each that
says whether it opens a document, a bit for whether it is a target (unless all are), and a CRC-32. The boundaries say
the same as those bits in offsets, for readers that need no ids. Each CRC starts from the header's and the block's
number, so a block of another shard, or from another place in this one, fails too.
"""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from torchtrain.config.degrees import ceil_div
from torchtrain.datasets.sources import remote
from torchtrain.errors import TorchtrainError

SHARD_VERSION = 2
BLOCK_TOKENS = 1024
MAGIC = b"ttshard"
_FIELDS = struct.Struct("<7sB4q64s")
HEADER_BYTES = _FIELDS.size + 4
_CHUNK_TOKENS = 1024 * BLOCK_TOKENS  # copied at once

Boundaries = tuple[np.ndarray, np.ndarray]


class Damaged(TorchtrainError):
    """Stored tokens are not what was written. The message says where and how, and whoever opened them adds the fix."""


class Window(NamedTuple):
    """Consecutive tokens; and for each, whether it is a target and whether it opens a document."""

    tokens: np.ndarray
    is_target: np.ndarray
    opens: np.ndarray

    @classmethod
    def join(cls, windows: Sequence["Window"]) -> "Window":
        return windows[0] if len(windows) == 1 else cls(*map(np.concatenate, zip(*windows, strict=True)))

    @classmethod
    def marked(cls, tokens: np.ndarray, start: int, boundaries: Boundaries) -> "Window":
        """`tokens` begin at offset `start` of a shard with these boundaries."""
        (starts, switches), stop = boundaries, start + len(tokens)
        opens = np.zeros(len(tokens), bool)
        opens[starts[starts.searchsorted(start) : starts.searchsorted(stop)] - start] = True
        return cls(tokens.astype(np.int64), switches.searchsorted(np.arange(start, stop), "right") % 2 == 0, opens)


class Shard(Protocol):
    """Any thread may read one."""

    @property
    def path(self) -> str: ...
    @property
    def n_tokens(self) -> int: ...
    @property
    def n_switches(self) -> int: ...
    @property
    def digest(self) -> str: ...

    def read(self, start: int, stop: int) -> Window:
        """Like a slice, it stops at the shard's end."""

    def boundaries(self) -> Boundaries:
        """The offsets at which documents open, and those at which tokens stop or start being targets."""


class Header(NamedTuple):
    """All that a reader needs to know of a shard. Indexes list it, so that a start opens no shard."""

    version: int
    n_documents: int
    n_switches: int
    n_tokens: int
    width: int  # bytes an id
    digest: str  # of the content; a run's data fingerprint is made of these

    def pack(self) -> bytes:
        return _with_crc(_FIELDS.pack(MAGIC, *self[:-1], self.digest.encode()), 0)

    def seed(self, block: int) -> int:
        return (int.from_bytes(self.pack()[-4:], "little") + block) % 2**32

    @property
    def file_name(self) -> str:
        return f"shards/{self.digest}.shard"

    @property
    def n_blocks(self) -> int:
        return ceil_div(self.n_tokens, BLOCK_TOKENS)

    @property
    def block_bytes(self) -> int:
        n_bit_fields = 2 if self.n_switches else 1
        return BLOCK_TOKENS * self.width + BLOCK_TOKENS // 8 * n_bit_fields + 4

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.n_blocks * self.block_bytes + 8 * (self.n_documents + self.n_switches) + 4


@dataclass(frozen=True, eq=False, slots=True)
class ShardFile:
    """A shard as an index lists it. Its file is opened only to read it."""

    folder: str
    header: Header
    vocab_size: int
    on_damage: Callable[[str], str]  # takes the file's path, and gives the advice that ends the error

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.header.file_name}"

    @property
    def n_tokens(self) -> int:
        return self.header.n_tokens

    @property
    def n_switches(self) -> int:
        return self.header.n_switches

    @property
    def digest(self) -> str:
        return self.header.digest

    def read(self, start: int, stop: int) -> Window:
        header, size = self.header, self.header.block_bytes
        stop = min(stop, header.n_tokens)
        first, last = start // BLOCK_TOKENS, ceil_div(stop, BLOCK_TOKENS)
        with self._explained():
            content = read_exactly(self.path, HEADER_BYTES + first * size, HEADER_BYTES + last * size)
            blocks = np.frombuffer(content, np.uint8).reshape(-1, size)
            seed = header.seed(first)
            for i, (block, crc) in enumerate(zip(blocks[:, :-4], blocks[:, -4:].view("<u4").flat, strict=True)):
                if zlib.crc32(block.data, (seed + i) % 2**32) != crc:
                    raise Damaged(f"{self.path} is damaged or was replaced: block {first + i:,} fails its checksum")
            id_bytes = BLOCK_TOKENS * header.width
            ids, opens, targets = np.split(blocks[:, :-4], [id_bytes, id_bytes + BLOCK_TOKENS // 8], axis=1)
            wanted = slice(start - first * BLOCK_TOKENS, stop - first * BLOCK_TOKENS)
            tokens = ids.ravel().view(f"<u{header.width}")[wanted].astype(np.int64)
            if tokens.max(initial=0) >= self.vocab_size:
                raise Damaged(
                    f"{self.path} has the id {tokens.max()}, outside the tokenizer's {self.vocab_size} tokens"
                )
        is_target = np.unpackbits(targets)[wanted].view(bool) if header.n_switches else np.ones(len(tokens), bool)
        return Window(tokens, is_target, np.unpackbits(opens)[wanted].view(bool))

    def boundaries(self) -> Boundaries:
        header = self.header
        with self._explained():
            content = read_exactly(self.path, HEADER_BYTES + header.n_blocks * header.block_bytes, header.file_bytes)
            if content != _with_crc(content[:-4], header.seed(header.n_blocks)):
                raise Damaged(f"{self.path} is damaged or was replaced: its list of documents fails its checksum")
        offsets = np.frombuffer(content[:-4], "<i8")
        return offsets[: header.n_documents], offsets[header.n_documents :]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            raise TorchtrainError(f"{damage}. {self.on_damage(self.path)}") from None


def read_exactly(path: Path | str, start: int, stop: int) -> bytes:
    """Not through a memory map, which kills the process with SIGBUS when its file is cut or its server is lost."""
    try:
        if remote.is_remote(path):
            content = remote.read_object(str(path), start, stop) if start < stop else b""
        else:
            with open(path, "rb") as file:
                file.seek(start)
                content = file.read(stop - start)
    except (FileNotFoundError, remote.Missing):
        raise Damaged(f"{path} is missing") from None
    except OSError as error:
        raise TorchtrainError(
            f"cannot read {path}: {error.strerror or error}. Check its disk, and run again."
        ) from None
    if len(content) < stop - start:
        raise Damaged(f"{path} is truncated")
    return content


def header_of(tokens: np.ndarray, boundaries: Boundaries) -> Header:
    starts, switches = boundaries
    width = 2 if tokens.max(initial=0) < 2**16 else 4
    digest = hashlib.sha256()
    for array in (starts.astype("<i8"), switches.astype("<i8"), tokens.astype(f"<u{width}")):
        digest.update(array.data)
    return Header(SHARD_VERSION, len(starts), len(switches), len(tokens), width, digest.hexdigest())


def shard_bytes(header: Header, read: Callable[[int, int], Window], boundaries: Boundaries) -> Iterator[bytes]:
    """A shard's file, a few megabytes at a time."""
    yield header.pack()
    for start in range(0, header.n_tokens, _CHUNK_TOKENS):
        window = read(start, start + _CHUNK_TOKENS)
        padded = (np.pad(each, (0, -len(each) % BLOCK_TOKENS)).reshape(-1, BLOCK_TOKENS) for each in window)
        tokens, is_target, opens = padded
        columns = [tokens.astype(f"<u{header.width}").view(np.uint8), np.packbits(opens, 1)]
        if header.n_switches:
            columns.append(np.packbits(is_target, 1))
        blocks = np.hstack(columns)
        seed = header.seed(start // BLOCK_TOKENS)
        yield b"".join(_with_crc(block.tobytes(), (seed + i) % 2**32) for i, block in enumerate(blocks))
    yield _with_crc(np.concatenate(boundaries).astype("<i8").tobytes(), header.seed(header.n_blocks))


def _with_crc(content: bytes, seed: int) -> bytes:
    return content + zlib.crc32(content, seed).to_bytes(4, "little")

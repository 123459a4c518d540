"""Tokens on disk, read through memory maps.

A cached shard is one file: a header, the offsets at which documents open, the offsets at which tokens stop or start
being targets, and the tokens.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from torchtrain.files import replace_bytes

_HEADER = struct.Struct("<4q32s")  # documents, switches, tokens, bytes a token, SHA-256 of the rest


class Window(NamedTuple):
    """Consecutive tokens; and for each, whether it is a target and whether it opens a document."""

    tokens: np.ndarray
    is_target: np.ndarray
    opens: np.ndarray

    @classmethod
    def join(cls, windows: Sequence["Window"]) -> "Window":
        return windows[0] if len(windows) == 1 else cls(*map(np.concatenate, zip(*windows, strict=True)))


class Shard(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def n_tokens(self) -> int: ...
    @property
    def digest(self) -> str: ...
    def read(self, start: int, stop: int) -> Window: ...


@dataclass(frozen=True, eq=False)
class CachedShard:
    path: Path
    n_documents: int
    n_switches: int
    n_tokens: int
    width: int
    digest: str

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """None unless the file is there at its full length."""
        try:
            with path.open("rb", buffering=0) as file:
                documents, switches, tokens, width, digest = _HEADER.unpack(file.read(_HEADER.size))
                whole = file.seek(0, 2) == _HEADER.size + 8 * (documents + switches) + width * tokens
        except (FileNotFoundError, struct.error):
            return None
        return cls(path, documents, switches, tokens, width, digest.hex()) if whole else None

    def read(self, start: int, stop: int) -> Window:
        data = mapped(self)
        offsets = np.frombuffer(data, "<i8", self.n_documents + self.n_switches, _HEADER.size)
        starts, switches = offsets[: self.n_documents], offsets[self.n_documents :]
        tokens = np.frombuffer(data, f"<u{self.width}", self.n_tokens, _HEADER.size + offsets.nbytes)[start:stop]
        positions = np.arange(start, start + len(tokens))
        opens = np.zeros(len(tokens), bool)
        opens[starts[starts.searchsorted(start) : starts.searchsorted(stop)] - start] = True
        return Window(tokens.astype(np.int64), switches.searchsorted(positions, "right") % 2 == 0, opens)


def write_shard(path: Path, tokens: np.ndarray, starts: np.ndarray, switches: np.ndarray) -> None:
    width = 2 if tokens.max(initial=0) < 2**16 else 4
    body = b"".join([starts.astype("<i8").data, switches.astype("<i8").data, tokens.astype(f"<u{width}").data])
    header = _HEADER.pack(len(starts), len(switches), len(tokens), width, hashlib.sha256(body).digest())
    replace_bytes(path, header, body)


@lru_cache(maxsize=128)  # a map holds a file descriptor, and a large corpus has more shards than a process may open
def mapped(shard: Shard) -> np.ndarray:
    """A shard's bytes. Shards compare by identity, so a file that was made again is mapped again."""
    return np.memmap(shard.path, np.uint8, "r")

"""Streams of packed documents, cut into sequences and put in order by arithmetic, so that seeking is free."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise
from typing import Self

import numpy as np

from torchtrain.datasets.cache import key_of
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokens.shards import Shard, Window

NO_TARGET = -100
_ROUNDS = 8
_SCAN = 1 << 17  # tokens read at once in a search
_MOST_SHOWN = 100_000  # tokens of one document


@dataclass(frozen=True)
class Stream:
    """Tokens `begin` to `end` of one source's shards, laid end to end."""

    name: str
    weight: float | None
    shards: Sequence[Shard]
    offsets: Sequence[int]
    begin: int
    end: int

    @classmethod
    def of(cls, name: str, weight: float | None, shards: Sequence[Shard]) -> Self:
        offsets = [0, *accumulate(shard.n_tokens for shard in shards)]
        return cls(name, weight, shards, offsets, 0, offsets[-1])

    def __len__(self) -> int:
        return self.end - self.begin

    def read(self, start: int, stop: int) -> Window:
        """Like a slice, it stops at the stream's end."""
        start, stop = self.begin + start, min(self.begin + stop, self.end)
        windows = []
        while start < stop:
            i = bisect_right(self.offsets, start) - 1
            windows.append(self.shards[i].read(start - self.offsets[i], stop - self.offsets[i]))
            start = self.offsets[i + 1]
        return Window.join(windows)

    def document_starts(self, start: int, stop: int) -> Iterator[int]:
        for at in range(start, min(stop, len(self)), _SCAN):
            yield from (at + np.flatnonzero(self.read(at, min(at + _SCAN, stop)).opens)).tolist()

    def has_targets(self) -> bool:
        return any(self.read(at, at + _SCAN).is_target.any() for at in range(1, len(self), _SCAN))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """All but the last `fraction`, and that; cut between documents unless this moves the cut by half of either."""
        cut = len(self) - round(len(self) * fraction)
        reach = min(cut // 2, (len(self) - cut) // 2, _SCAN)
        cut = min(self.document_starts(cut - reach, cut + reach), key=lambda at: abs(at - cut), default=cut)
        return replace(self, end=self.begin + cut), replace(self, begin=self.begin + cut)


class Samples:
    """The sequences of one or more streams. Sequence i of a stream predicts its tokens i x seq_len + 1 onwards."""

    def __init__(
        self, streams: Sequence[Stream], tokenizer: Tokenizer, *, seq_len: int, shuffle: bool, mask_documents: bool
    ) -> None:
        self.streams = streams
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.shuffle = shuffle
        self.mask_documents = mask_documents
        self.n_tokens = sum(map(len, streams))
        self._lengths = [-(-(len(stream) - 1) // seq_len) for stream in streams]
        self._offsets = [0, *accumulate(self._lengths)]
        total = sum(stream.weight or 0 for stream in streams)
        # Whole numbers keep the interleaving exact at any position.
        shares = [max(1, round(stream.weight / total * 10**9)) for stream in streams if stream.weight]
        self._weights = shares or self._lengths
        contents = [([shard.digest for shard in stream.shards], stream.begin, stream.end) for stream in streams]
        self.fingerprint = key_of(tokenizer.fingerprint, contents, shares if len(streams) > 1 else [])

    def __len__(self) -> int:
        return self._offsets[-1]

    def epochs(self, n_sequences: int) -> list[tuple[str, float]]:
        """The passes over each source that so many sequences make. They differ only where sources have weights."""
        each = zip(self.streams, self._weights, self._lengths, strict=True)
        return [(stream.name, n_sequences * weight / sum(self._weights) / length) for stream, weight, length in each]

    def at_position(self, position: int, seed: int) -> Window:
        """The training sequence that comes after `position` others, with one token more for its last target."""
        source, turns = interleave(position, self._weights)
        epoch, index = divmod(turns, self._lengths[source])
        if self.shuffle:
            index = permute(index, self._lengths[source], f"{seed} {source} {epoch}")
        window = self._read(source, index)
        if missing := self.seq_len + 1 - len(window.tokens):
            # The last sequence is filled from the stream's start, which neither drops the tail nor pads a batch.
            window = Window.join([window, self.streams[source].read(0, missing)])
        return window

    def at_index(self, index: int) -> Window:
        """A sequence in stored order. The last one of a stream may be short."""
        source = bisect_right(self._offsets, index) - 1
        return self._read(source, index - self._offsets[source])

    def _read(self, source: int, index: int) -> Window:
        return self.streams[source].read(index * self.seq_len, (index + 1) * self.seq_len + 1)


def permute(index: int, n: int, key: str) -> int:
    """Where the permutation of range(n) that `key` picks sends `index`.

    A Feistel network permutes a power of four; applying it again until the result is below n permutes range(n).
    """
    half = max(2, ((n - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        index = left << half | right
        if index < n:
            return index


def interleave(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source whose turn it is, and how many turns it has had. Each sum(weights) turns give each its weight."""
    rest = sum(weights)
    for source, weight in enumerate(weights):
        turns = position * weight // rest
        if (position + 1) * weight // rest > turns:
            return source, turns
        position, rest = position - turns, rest - weight
    raise AssertionError("the last source takes every turn that is left")


def show_documents(samples: Samples, n: int) -> Iterator[str]:
    """The first `n` documents of each source, decoded from the cache with their special tokens."""
    for stream in samples.streams:
        bounds = chain([0], stream.document_starts(1, len(stream)), [len(stream)])
        for start, stop in islice(pairwise(bounds), n):
            shown = min(stop, start + _MOST_SHOWN)
            text = samples.tokenizer.decode(stream.read(start, shown).tokens, special=True)
            yield text if shown == stop else f"{text} [and {stop - shown:,} more tokens]"

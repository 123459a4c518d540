"""Streams of documents, made into sequences and put in order by arithmetic, so that seeking is free."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple, Self

import numpy as np

from torchtrain.config.degrees import ceil_div
from torchtrain.datasets.cache import key_of
from torchtrain.datasets.packing import Documents, Packing
from torchtrain.datasets.sources.remote import is_remote
from torchtrain.datasets.store.excerpt import Excerpt
from torchtrain.datasets.store.shards import Shard, Window
from torchtrain.datasets.tokenizer import Tokenizer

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
    has_examples: bool = False  # records with responses, as opposed to plain text
    has_pairs: bool = False  # then every two documents are a preference pair, and count as one but in `read`
    left_out: str = ""  # what its files had that the shards have not
    packing: Packing | None = None  # None: sequences are cut wherever they end
    holes: Sequence[tuple[int, int]] = ()  # ranges of its shards' tokens that `without_holes` takes out

    @classmethod
    def of(cls, name: str, weight: float | None, shards: Sequence[Shard]) -> Self:
        offsets = [0, *accumulate(shard.n_tokens for shard in shards)]
        return cls(name, weight, shards, offsets, 0, offsets[-1])

    def __len__(self) -> int:
        return self.end - self.begin

    @cached_property
    def contents(self) -> tuple[object, ...]:
        """What decides its sequences of a given length."""
        tokens = [shard.digest for shard in self.shards], self.begin, self.end, *self.holes
        return tokens if self.packing is None else (*tokens, self.packing.digest)

    @cached_property
    def identity(self) -> str:
        return key_of(self.contents)

    def read(self, start: int, stop: int) -> Window:
        """Like a slice, it stops at the stream's end."""
        start, stop = self.begin + start, min(self.begin + stop, self.end)
        windows = []
        while start < stop:
            i = bisect_right(self.offsets, start) - 1
            windows.append(self.shards[i].read(start - self.offsets[i], stop - self.offsets[i]))
            start = self.offsets[i + 1]
        return Window.join(windows)

    def opens_in(self, window: Window, start: int) -> np.ndarray:
        """Where documents open in what `read` gave from `start`."""
        if not self.has_pairs:
            return np.flatnonzero(window.opens)
        first, last = self._pair_starts.searchsorted([start, start + len(window.tokens)])
        return self._pair_starts[first:last] - start

    @cached_property
    def _pair_starts(self) -> np.ndarray:
        return self.documents().starts

    def document_starts(self, start: int, stop: int) -> Iterator[int]:
        for at in range(start, min(stop, len(self)), _SCAN):
            yield from (at + self.opens_in(self.read(at, min(at + _SCAN, stop)), at)).tolist()

    def has_targets(self) -> bool:
        if not any(shard.n_switches for shard in self.shards):  # plain text need not be read
            return len(self) > 1
        return any(self.read(at, at + _SCAN).is_target.any() for at in range(1, len(self), _SCAN))

    def documents(self) -> Documents:
        """From the shards' lists of their documents, without their tokens."""
        starts, switches = [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
        for shard, offset in zip(self.shards, self.offsets, strict=False):
            if offset >= self.end or offset + shard.n_tokens <= self.begin:
                continue
            opens, flips = shard.boundaries()
            starts.append(opens + (offset - self.begin))
            # Each shard begins with targets, so one that ends without must switch back.
            switches.append(np.append(flips, np.full(len(flips) % 2, shard.n_tokens)) + (offset - self.begin))
        inside = np.unique(np.concatenate(starts).clip(0))
        inside = inside[inside < len(self)][:: 2 if self.has_pairs else 1]
        return Documents(inside, np.concatenate(switches).clip(0, len(self)), len(self))

    def split(self, fraction: float, *, between_examples: bool = False) -> tuple[Self, Self]:
        """All but the last `fraction`, and that. Plain text is cut inside a document if no boundary is near."""
        cut = len(self) - round(len(self) * fraction)
        near: Iterable[int]
        if self.has_pairs:  # never cut, even if there is but one
            near = self._pair_starts[1:].tolist() or [len(self)]
        elif between_examples:
            near = self.document_starts(max(1, cut - _SCAN), cut + _SCAN)
        else:
            reach = min(cut // 2, (len(self) - cut) // 2, _SCAN)
            near = self.document_starts(cut - reach, cut + reach)
        cut = min(near, key=lambda at: abs(at - cut), default=cut)
        return replace(self, end=self.begin + cut), replace(self, begin=self.begin + cut)

    def without_holes(self) -> Self:
        holes = [(start, stop) for start, stop in self.holes if self.begin <= start < self.end]
        if not holes:
            return replace(self, holes=())
        edges = [self.begin, *chain(*holes), self.end]
        kept: dict[int, list[tuple[int, int]]] = {}  # by shard
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            while start < stop:
                i = bisect_right(self.offsets, start) - 1
                end = min(stop, self.offsets[i + 1])
                kept.setdefault(i, []).append((start - self.offsets[i], end - self.offsets[i]))
                start = end
        rest = self.of(self.name, self.weight, [Excerpt(self.shards[i], ranges) for i, ranges in kept.items()])
        return replace(rest, has_examples=self.has_examples, has_pairs=self.has_pairs, left_out=self.left_out)


class Cursor(NamedTuple):
    """A place in the endless order of a source's sequences."""

    order: int  # with the seed, it picks each epoch's shuffle
    turns: int = 0  # sequences that were taken already


class Draw(NamedTuple):
    """One sequence: ranges of one source's tokens."""

    source: int
    ranges: list[tuple[int, int]]


class Samples:
    """The sequences of one or more streams.

    Sequence i of a stream predicts its tokens i x seq_len + 1 onwards, unless the stream has a packing of whole
    examples. With `mask_documents=None`, just those examples are masked.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        tokenizer: Tokenizer,
        *,
        seq_len: int,
        shuffle: bool,
        mask_documents: bool | None,
    ) -> None:
        self.streams = streams
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.shuffle = shuffle
        self._masked = [s.packing is not None if mask_documents is None else mask_documents for s in streams]
        self.mask_documents = any(self._masked)
        self.n_tokens = sum(len(s) if s.packing is None else s.packing.counts.tokens for s in streams)
        self._lengths = [ceil_div(len(s) - 1, seq_len) if s.packing is None else len(s.packing) for s in streams]
        self._offsets = [0, *accumulate(self._lengths)]
        total = sum(stream.weight or 0 for stream in streams)
        # Whole numbers keep the interleaving exact at any position.
        shares = [max(1, round(stream.weight / total * 10**9)) for stream in streams if stream.weight]
        self._weights = shares or self._lengths
        contents = [stream.contents for stream in streams]
        self.fingerprint = key_of(tokenizer.fingerprint, contents, shares if len(streams) > 1 else [])

    def __len__(self) -> int:
        return self._offsets[-1]

    def for_seq_len(self, seq_len: int) -> "Samples":
        """The same targets, in sequences of this length. Examples stay as they are, since fewer or more might fit."""
        if any(stream.packing is not None for stream in self.streams):
            return self
        mask = self.mask_documents
        return Samples(self.streams, self.tokenizer, seq_len=seq_len, shuffle=self.shuffle, mask_documents=mask)

    def epochs(self, n_sequences: int, cursors: Sequence[Cursor] = ()) -> list[tuple[str, float]]:
        """The passes over each source that so many sequences make, with those before `cursors`."""
        passes, total = [], sum(self._weights)
        for i, stream in enumerate(self.streams):
            earlier = cursors[i].turns if cursors else 0
            passes.append((stream.name, (earlier + n_sequences * self._weights[i] / total) / self._lengths[i]))
        return passes

    @property
    def is_remote(self) -> bool:
        return any(is_remote(stream.shards[0].path) for stream in self.streams)

    def indices(self, source: int) -> range:
        """A source's sequences, as `at_index` counts them."""
        return range(self._offsets[source], self._offsets[source + 1])

    def turns(self, n_sequences: int) -> list[int]:
        """How many of the first so many training sequences each source gives."""
        rest, turns = sum(self._weights), []
        for weight in self._weights:
            turns.append(n_sequences * weight // rest)
            n_sequences, rest = n_sequences - turns[-1], rest - weight
        return turns

    def draw(self, position: int, seed: int, cursors: Sequence[Cursor] = (), *, wrap: bool = True) -> Draw:
        """The training sequence that comes after `position` others, where the sources go on from `cursors`."""
        source, turns = interleave(position, self._weights)
        cursor = cursors[source] if cursors else Cursor(source)
        epoch, index = divmod(cursor.turns + turns, self._lengths[source])
        if self.shuffle:
            index = permute(index, self._lengths[source], f"{seed} {cursor.order} {epoch}")
        ranges = self._ranges(source, index)
        missing = self.seq_len + 1 - (ranges[0][1] - ranges[0][0])
        if wrap and missing and self.streams[source].packing is None:
            # The last sequence is filled from the stream's start, which neither drops the tail nor pads a batch.
            ranges.append((0, missing))
        return Draw(source, ranges)

    def at_position(self, position: int, seed: int) -> Window:
        return self.read(self.draw(position, seed))

    def at_index(self, index: int) -> Window:
        """A sequence in stored order. The last one of a stream may be short."""
        source = bisect_right(self._offsets, index) - 1
        return self.read(Draw(source, self._ranges(source, index - self._offsets[source])))

    def read(self, draw: Draw) -> Window:
        """The sequence's tokens, and one more for its last target."""
        stream = self.streams[draw.source]
        windows = [stream.read(start, stop) for start, stop in draw.ranges]
        if stream.packing is not None:
            for window in windows:
                window.opens[0], window.is_target[0] = True, False
            if sum(len(window.tokens) for window in windows) <= self.seq_len:
                windows.append(Window(np.zeros(1, np.int64), np.zeros(1, bool), np.zeros(1, bool)))
        window = Window.join(windows)
        if self.mask_documents and not self._masked[draw.source]:  # plain text reads as it does without the others
            window.opens[:] = False
        return window

    def _ranges(self, source: int, index: int) -> list[tuple[int, int]]:
        packing = self.streams[source].packing
        if packing is not None:
            return packing.ranges(index)
        return [(index * self.seq_len, min((index + 1) * self.seq_len + 1, len(self.streams[source])))]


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

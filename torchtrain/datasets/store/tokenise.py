"""Raw files to the content of their shards.

Shards end at places that depend only on the text, and a run's data fingerprint is made of their digests. So another
SHARD_CHARS or _SEGMENT_COST would make stored runs find other data.
"""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.segments import Segment
from torchtrain.datasets.sources.source import DataFile
from torchtrain.datasets.store.documents import segments_of
from torchtrain.datasets.store.laid_out import LayoutCheck
from torchtrain.datasets.store.shards import Boundaries, Shard
from torchtrain.datasets.tokenizer import Tokenizer

SHARD_CHARS = 32 << 20
_CALL_CHARS = 1 << 20  # for one call of the tokenizer, whose results take a hundred bytes a token
_SEGMENT_COST = 32  # in characters, so that a shard of tiny records fits in memory too
_SAMPLE_TOKENS = 1 << 15  # at the start of each shard, in which unknown tokens are counted


@dataclass
class ShardText:
    """One shard's text, the files that it comes from, and how many bytes of all files were read by its end."""

    files: list[DataFile]
    segments: list[Segment] = field(default_factory=list)
    cost: int = 0
    bytes_read: int = 0


def shard_texts(files: Iterable[DataFile], reader: Reader, tokenizer: Tokenizer) -> Generator[ShardText, None, None]:
    text, layout = ShardText([]), LayoutCheck(tokenizer)
    for file in files:
        text.files.append(file)
        for segment in segments_of(file, reader, tokenizer, layout):
            if text.cost >= SHARD_CHARS:
                text.bytes_read = reader.bytes_read
                yield text
                text = ShardText([file])
            text.segments.append(segment)
            text.cost += _cost(segment)
    layout.refuse_if_most_are()
    if text.segments:
        text.bytes_read = reader.bytes_read
        yield text


def _cost(segment: Segment) -> int:
    return _SEGMENT_COST + (len(segment.content) if isinstance(segment.content, str) else 0)


def encode(segments: list[Segment], tokenizer: Tokenizer) -> tuple[np.ndarray, Boundaries]:
    """A shard's ids and boundaries."""
    costs = np.cumsum(list(map(_cost, segments)))
    bounds = [0, *(np.flatnonzero(np.diff(costs // _CALL_CHARS)) + 1), len(segments)]

    def call(span: tuple[int, int]) -> tuple[np.ndarray, list[int]]:
        encoded = tokenizer.encode_segments(segments[slice(*span)])
        return np.fromiter(chain.from_iterable(encoded), np.uint32), list(map(len, encoded))

    pieces, lengths = [], [0]
    # Two calls at once, so that one has the cores while Python unpacks the other's result.
    with ThreadPoolExecutor(2) as pool:
        for ids, counts in pool.map(call, pairwise(bounds)):
            pieces.append(ids)
            lengths += counts
    tokens, offsets = np.concatenate(pieces), np.cumsum(lengths)[:-1]
    is_target = np.array([True] + [segment.is_target for segment in segments])
    opens = np.array([segment.opens for segment in segments])
    starts = offsets[opens & (offsets < len(tokens))]
    switches = offsets[is_target[1:] != is_target[:-1]]
    return tokens, (starts, switches)


def count_unknown(shards: Iterable[Shard], tokenizer: Tokenizer) -> dict[str, int]:
    """As `Tally.sampled` has it. BOS, EOS and a template's special tokens are not text, and do not count."""
    counts = dict.fromkeys(["tokens", "targets", "unknown tokens", "unknown targets"], 0)
    markers = list(set(tokenizer.specials.values()) - {tokenizer.unknown_id})
    for shard in shards:
        if shard.n_tokens and tokenizer.unknown_id is not None:
            window = shard.read(0, _SAMPLE_TOKENS)
            is_text, is_unknown = ~np.isin(window.tokens, markers), window.tokens == tokenizer.unknown_id
            for name, counted in (("tokens", is_text), ("targets", is_text & window.is_target)):
                counts[name] += int(counted.sum())
                counts[f"unknown {name}"] += int((counted & is_unknown).sum())
    return {name: n for name, n in counts.items() if n}

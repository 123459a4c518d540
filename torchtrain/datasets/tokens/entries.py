"""Which entry of the token cache holds a part's tokens: a key of its content, its options and how it is read."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from torchtrain.datasets.cache import Cache, key_of, remembered
from torchtrain.datasets.files.parts import Part, check_unchanged
from torchtrain.datasets.files.sources import Source
from torchtrain.datasets.samples import Stream
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokens.index import open_entry
from torchtrain.datasets.tokens.layout import FIRST_RELEASE, probe, sample_of


def entry_folders(
    source: Source, parts: Sequence[Part], tokenizer: Tokenizer, cache: Cache, shard_chars: int
) -> list[Path]:
    """Each part's place in the cache. Its files are sampled again only when this package's code has changed."""
    files = sorted(Path(__file__).parents[1].glob("**/[!.]*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    probes = list(map(probe, ("text", "json", "csv", "turns")))  # these also notice code that a script has patched

    def find(part: Part) -> Path:
        inputs = key_of(part.content, source.recipe, tokenizer.fingerprint, shard_chars)
        choose = partial(_key_with_layout, cache.root / "tokens" / inputs, part, source, tokenizer)
        try:
            key = remembered(cache.root / "layouts" / f"{key_of(inputs, code, probes)}.json", choose)
        except OSError:  # a finished cache may be read-only
            key = choose()
        return cache.root / "tokens" / key

    return cache.map(find, parts)


def _key_with_layout(old_folder: Path, part: Part, source: Source, tokenizer: Tokenizer) -> str:
    """Version 0.1 made `old_folder`, keyed by the inputs alone. It serves as long as the part reads as it did then."""
    sample = sample_of(part.files, source.options, tokenizer)
    check_unchanged(part.files)
    segments = sample.start + sample.later
    encoded = tokenizer.encode_segments(segments)
    marked = [[(token, segment.is_target) for token in ids] for segment, ids in zip(segments, encoded, strict=True)]
    if (old := open_entry(old_folder)) and old[0] and sample.probes.items() <= FIRST_RELEASE.items():
        start = list(chain.from_iterable(marked[: len(sample.start)]))
        stored = Stream.of("", None, old[0]).read(0, max(1, len(start) + sample.is_whole))  # no token may follow
        if start == list(zip(stored.tokens.tolist(), stored.is_target.tolist(), strict=True)):
            return old_folder.name
    return key_of(old_folder.name, marked, [segment.opens for segment in segments], sample.probes)

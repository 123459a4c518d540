"""The config's data sections to samples, building whatever the cache lacks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torchtrain.config.data import DataSection, ValidationSection
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets.cache import Cache, key_of, open_cache
from torchtrain.datasets.files.parts import Part, find_parts
from torchtrain.datasets.files.sources import Source, find_sources
from torchtrain.datasets.readers.faults import Tally
from torchtrain.datasets.samples import Samples, Stream
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokenizer.loader import load_tokenizer
from torchtrain.datasets.tokenizer.train import trained_tokenizer
from torchtrain.datasets.tokens.arrays import open_token_array
from torchtrain.datasets.tokens.shards import Shard
from torchtrain.datasets.tokens.tokenise import tokenise
from torchtrain.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Samples
    validation: Samples | None


def prepare_corpus(
    data: DataSection,
    tokenizer: TokenizerSection,
    validation: ValidationSection,
    *,
    seq_len: int,
    default_vocab_size: int,
    rank: int = 0,
    size: int = 1,
) -> Corpus:
    """Every rank may call this at once: they share the work through the cache folder, with no collective.

    Raises UserError on each of them.
    """
    with open_cache(data.cache_folder, rank, size) as cache:
        # All names are checked before any long work.
        given = load_tokenizer(tokenizer.path) if tokenizer.path else None
        sources = find_sources(data.dataset, data, "data.dataset", cache)
        others = find_sources(validation.dataset or [], data, "validation.dataset", cache)
        _warn_of_overlap(sources, others)
        parts = [find_parts(source, cache) for source in sources]
        contents = [key_of([part.content for part in each]) for each in parts]
        coder = given or trained_tokenizer(sources, contents, tokenizer.vocab_size or default_vocab_size, cache)
        held_out = [_stream(other, find_parts(other, cache), coder, cache) for other in others]
        streams = [_stream(source, each, coder, cache) for source, each in zip(sources, parts, strict=True)]
    if coder.eos_id is None and coder.bos_id is None:
        logger.warning("The tokenizer has no BOS and no EOS token, so nothing marks where documents end")
    if validation.fraction:
        streams, held_out = _split(streams, validation.fraction)
    for stream in streams:
        _check_trainable(stream, seq_len, validation.fraction)
    samples = partial(Samples, tokenizer=coder, seq_len=seq_len, mask_documents=data.mask_documents)
    return Corpus(coder, samples(streams, shuffle=data.shuffle), samples(held_out, shuffle=False) if held_out else None)


def prepare_evaluation(
    data: DataSection,
    tokenizer: Tokenizer,
    validation: ValidationSection | None = None,
    *,
    seq_len: int,
    rank: int = 0,
    size: int = 1,
) -> Samples:
    """What `validation` holds out, or else all of `data.dataset`. It may be shorter than one sequence."""
    validation = validation or ValidationSection()
    key = "validation.dataset" if validation.dataset else "data.dataset"
    with open_cache(data.cache_folder, rank, size) as cache:
        sources = find_sources(validation.dataset or data.dataset, data, key, cache)
        streams = [_stream(each, find_parts(each, cache), tokenizer, cache) for each in sources]
    if validation.fraction:
        _, streams = _split(streams, validation.fraction)
    return Samples(streams, tokenizer, seq_len=seq_len, shuffle=False, mask_documents=data.mask_documents)


def _split(streams: Sequence[Stream], fraction: float) -> tuple[list[Stream], list[Stream]]:
    """What is trained on, and what is held out."""
    pairs = [stream.split(fraction) for stream in streams]
    if not (held_out := [end for _, end in pairs if end.has_targets()]):
        raise UserError(f"validation.fraction = {fraction} holds out no targets. Raise it.")
    return [start for start, _ in pairs], held_out


def _warn_of_overlap(sources: Sequence[Source], held_out: Sequence[Source]) -> None:
    # All that is known of a file but its path, which may be spelt in several ways.
    paths = {file[1:]: file.path for source in held_out for file in source.files}
    if both := next((paths[file[1:]] for source in sources for file in source.files if file[1:] in paths), None):
        logger.warning("%s is in validation.dataset, and is trained on too. Narrow data.dataset.", both)


def _check_trainable(stream: Stream, seq_len: int, fraction: float) -> None:
    after = f" after validation.fraction = {fraction}" if fraction else ""
    if len(stream) <= seq_len:
        raise UserError(
            f"{stream.name} has {len(stream):,} tokens{after}, less than one sequence of {seq_len:,} and a last "
            "target. Lower training.seq_len, or add data."
        )
    if not stream.has_targets():
        raise UserError(f"{stream.name} has no targets left{after}. Lower it.")


def _stream(source: Source, parts: Sequence[Part], tokenizer: Tokenizer, cache: Cache) -> Stream:
    shards: Sequence[Shard]
    if source.holds_tokens:
        shards = cache.map(lambda part: open_token_array(part, source.options.token_dtype, tokenizer, cache), parts)
        left_out = Tally()
    else:
        shards, left_out = tokenise(source, parts, tokenizer, cache)
    stream = Stream.of(source.name, source.weight, [shard for shard in shards if shard.n_tokens])
    if not stream.has_targets():
        raise UserError(f"{source.name} has no targets to learn from: {str(left_out) or 'it is empty'}.")
    if str(left_out):
        logger.warning("%s: %s.", source.name, left_out)
    return stream

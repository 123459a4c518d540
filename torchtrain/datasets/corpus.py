"""The config's data sections to samples, building whatever the cache lacks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchtrain.config.data import DataSection, TokenizerSection, ValidationSection
from torchtrain.datasets.build import tokenise
from torchtrain.datasets.cache import cache_root, key_of, staggered
from torchtrain.datasets.parts import Part, find_parts
from torchtrain.datasets.reader import Tally
from torchtrain.datasets.samples import Samples, Stream
from torchtrain.datasets.sources import Source, find_sources
from torchtrain.datasets.token_arrays import open_token_array
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.datasets.tokenizer_files import load_tokenizer
from torchtrain.datasets.tokenizer_training import trained_tokenizer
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
    with _cache(data) as root:
        # All names are checked before any long work.
        given = load_tokenizer(tokenizer.path) if tokenizer.path else None
        sources = find_sources(data.dataset, data, "data.dataset", root, rank, size)
        others = find_sources(validation.dataset or [], data, "validation.dataset", root, rank, size)
        parts = [find_parts(source, root, rank, size) for source in sources]
        contents = [key_of([part.content for part in each]) for each in parts]
        coder = given or trained_tokenizer(sources, contents, tokenizer.vocab_size or default_vocab_size, root)
        held_out = [_stream(other, find_parts(other, root, rank, size), coder, root, rank, size) for other in others]
        streams = [_stream(source, each, coder, root, rank, size) for source, each in zip(sources, parts, strict=True)]
    if coder.eos_id is None and coder.bos_id is None:
        logger.warning("The tokenizer has no BOS and no EOS token, so nothing marks where documents end")
    if validation.fraction:
        streams, held_out = map(list, zip(*(stream.split(validation.fraction) for stream in streams), strict=True))
        if not (held_out := [stream for stream in held_out if stream.has_targets()]):
            raise UserError(f"validation.fraction = {validation.fraction} holds out no targets. Raise it.")
    for stream in streams:
        if len(stream) <= seq_len or not stream.has_targets():
            after = f" after validation.fraction = {validation.fraction}" if validation.fraction else ""
            lack = f"{len(stream):,} tokens{after}, less than one sequence of {seq_len:,} and a target"
            mend = f"{lack}. Lower training.seq_len" if len(stream) <= seq_len else f"no targets{after}. Lower it"
            raise UserError(f"{stream.name} has {mend}, or add data.")
    return Corpus(
        coder,
        Samples(streams, coder, seq_len=seq_len, shuffle=data.shuffle, mask_documents=data.mask_documents),
        Samples(held_out, coder, seq_len=seq_len, shuffle=False, mask_documents=data.mask_documents)
        if held_out
        else None,
    )


def prepare_evaluation(
    data: DataSection, tokenizer: Tokenizer, *, seq_len: int, rank: int = 0, size: int = 1
) -> Samples:
    """All of `data.dataset`, for `validation_batches`. It may be shorter than one sequence."""
    with _cache(data) as root:
        sources = find_sources(data.dataset, data, "data.dataset", root, rank, size)
        streams = [_stream(each, find_parts(each, root, rank, size), tokenizer, root, rank, size) for each in sources]
    return Samples(streams, tokenizer, seq_len=seq_len, shuffle=False, mask_documents=data.mask_documents)


@contextmanager
def _cache(data: DataSection) -> Iterator[Path]:
    root = cache_root(data.cache_folder)
    try:
        yield root
    except OSError as error:  # the readers report their own
        raise UserError(
            f"cannot use the token cache in {root.parent}: {error.strerror or error}. Set data.cache_folder to another."
        ) from None


def _stream(source: Source, parts: Sequence[Part], tokenizer: Tokenizer, root: Path, rank: int, size: int) -> Stream:
    if source.holds_tokens:
        arrays = {
            i: open_token_array(parts[i].files[0], parts[i].content, source.options.token_dtype, tokenizer, root)
            for i in staggered(range(len(parts)), rank, size)
        }
        stream = Stream.of(source.name, source.weight, [arrays[i] for i in sorted(arrays) if arrays[i].n_tokens])
        tallies: list[Tally] = []
    else:
        built = tokenise(source, parts, tokenizer, root, rank, size)
        stream = Stream.of(source.name, source.weight, [shard for each, _ in built for shard in each if shard.n_tokens])
        tallies = [tally for _, tally in built]
    notes = []
    if empty := sum(tally.empty for tally in tallies):
        notes.append(f"left out {_count(empty, 'record')} with no text or no response")
    if bad := sum(tally.bad for tally in tallies):
        notes.append(f"skipped {_count(bad, 'bad record')}")
    if cut_short := sum(tally.cut_short for tally in tallies):
        notes.append(f"skipped all or the rest of {_count(cut_short, 'file')}")
    first = next((f". The first: {tally.first_bad}" for tally in tallies if tally.first_bad), "")
    if not stream.has_targets():
        prompts = " If its records are prompts without responses, set data.train_on_prompts = true." if empty else ""
        raise UserError(
            f"{source.name} has no targets to learn from: {', '.join(notes) or 'it is empty'}{first}.{prompts}"
        )
    if notes:
        logger.warning("%s: %s%s.", source.name, ", ".join(notes), first)
    return stream


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"

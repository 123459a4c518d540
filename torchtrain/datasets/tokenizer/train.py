"""A SentencePiece model trained on a sample of the data.

The same files give the same model on every machine that has the same version of the library.
"""

import hashlib
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchtrain.config.degrees import ceil_div
from torchtrain.config.reading import MAX_VOCAB_SIZE
from torchtrain.datasets.cache import Cache, key_of, locked
from torchtrain.datasets.sources.source import Source
from torchtrain.datasets.tokenizer.loading import load_tokenizer
from torchtrain.datasets.tokenizer.sample import Outline, held_characters, holds_ids, sample_text
from torchtrain.datasets.tokenizer.tokenizer import Tokenizer
from torchtrain.errors import UserError
from torchtrain.files import replace_bytes

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 16 << 20
_RATE_BYTES = 1 << 20  # of text, to estimate its tokens a character
_FIXED_PIECES = 3 + 256  # unknown, BOS, EOS and the bytes


class Material(NamedTuple):
    """The sources to learn from, and what validation holds out."""

    sources: Sequence[Source]
    separate: Sequence[Source]  # validation.dataset
    fraction: float
    whole: bool  # whether `fraction` is cut between the documents of plain text too


def trained_tokenizer(material: Material, content: str, vocab_size: int, cache: Cache) -> Tokenizer:
    """`content` is a key for what the files contain."""
    if vocab_size <= _FIXED_PIECES:
        raise UserError(
            f"a trained tokenizer needs more than {vocab_size} tokens, as it has one for each byte. "
            f"Set tokenizer.vocab_size to at least {_FIXED_PIECES + 1}, or set tokenizer.path."
        )
    if vocab_size > MAX_VOCAB_SIZE:
        raise UserError(
            f"a tokenizer may have {MAX_VOCAB_SIZE:,} tokens, not {vocab_size:,}. Set tokenizer.vocab_size."
        )
    for source in material.sources:
        if source.holds_tokens:
            raise holds_ids(source)
    recipes = [source.recipe for source in (*material.sources, *material.separate)]
    key = key_of(content, recipes, material.fraction, material.fraction and material.whole, vocab_size, SAMPLE_BYTES)
    path = cache.root / "tokenizers" / f"{key}.model"
    if tokenizer := _cached(path):
        return tokenizer
    with locked(path, wait=True):
        if tokenizer := _cached(path):
            return tokenizer
        if path.exists():
            logger.warning("The cached tokenizer %s is damaged, so it is trained again", path)
        model = _train_without_held_out(material, vocab_size)
        replace_bytes(path.with_suffix(".sha256"), _checksum(model))  # first, so that no new model is without one
        replace_bytes(path, model)
    return load_tokenizer(path)


def _cached(path: Path) -> Tokenizer | None:
    """None if it is missing or damaged."""
    checksum = path.with_suffix(".sha256")
    is_whole = path.exists() and checksum.exists() and checksum.read_bytes() == _checksum(path.read_bytes())
    return load_tokenizer(path) if is_whole else None


def _checksum(model: bytes) -> bytes:
    return hashlib.sha256(model).hexdigest().encode()


def _train_without_held_out(material: Material, vocab_size: int) -> bytes:
    """`fraction` counts tokens, which only the tokenizer can tell. So a larger share of the text is kept from it, and
    that share grows until it has enough tokens.
    """
    sources, separate, fraction, whole = material
    budget = SAMPLE_BYTES // len(sources)
    if not (separate or fraction):
        return _train([text for source in sources for text in sample_text(source, budget)], vocab_size)
    outlines = [Outline.of(source) for source in sources]
    others = [(Outline.of(source), 0) for source in separate if not source.holds_tokens]
    share = most_held = _larger(fraction)  # the cut may move so far, to where a document ends
    while True:
        share = _larger(share)
        cuts = [(outline, outline.cut(share, whole=whole)) for outline in outlines]
        held = held_characters([*cuts, *others])
        samples = [sample_text(outline.source, budget, outline.outside(held)) for outline in outlines]
        model = _train([text for sample in samples for text in sample], vocab_size)
        if not fraction or all(_share_of_tokens(outline, cut, model) >= most_held for outline, cut in cuts):
            return model


def _larger(share: float) -> float:
    return share + min(share, 1 - share) / 2


def _share_of_tokens(outline: Outline, cut: int, model: bytes) -> float:
    """Of a source's tokens, those after the character `cut`. A sample of each side gives its rate."""
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def n_tokens(start: int, stop: int) -> float:
        texts = list(sample_text(outline.source, _RATE_BYTES, outline.between(start, stop)))
        counted = sum(len(ids) + 2 for ids in processor.encode(texts))  # with BOS and EOS
        return (stop - start) * (counted / sum(map(len, texts)) if texts else 1)

    before, after = n_tokens(0, cut), n_tokens(cut, outline.length)
    return after / (before + after) if before else 1


def _train(sample: list[str], vocab_size: int) -> bytes:
    import sentencepiece

    logger.info("Training a tokenizer of up to %d tokens on %.1f MB", vocab_size, sum(map(len, sample)) / 1e6)
    # Each character that the trainer sees gets a piece. Rare ones are left to the bytes, so that merges have room.
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 256):
        codes = np.bincount(np.frombuffer("".join(sample[start : start + 256]).encode("utf-32-le"), "<u4"))
        counts[: len(codes)] += codes
    counts[ord(" ")] = counts.max() + 1  # only its own piece decodes as a space
    by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    rare = by_count[ceil_div(vocab_size - _FIXED_PIECES, 2) :].tolist()
    blanked = dict.fromkeys([*rare, 0, 0x2581, 0x2585], " ")  # the trainer reserves these three
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text.translate(blanked) for text in [" ", *sample]),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentence_length=1 << 16,
        # These five make decoding give back exactly what was encoded.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,  # the model records it, so it must not depend on the machine
        minloglevel=2,
    )
    return model.getvalue()

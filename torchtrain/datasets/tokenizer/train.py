"""A SentencePiece model trained on a sample of the data.

The same files give the same model on every machine that has the same version of the library.
"""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from torchtrain.datasets.cache import Cache, claim, key_of
from torchtrain.datasets.files.sources import Source
from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.segments import cut_text
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokenizer.chat import HEADINGS, TURN_END
from torchtrain.datasets.tokenizer.loader import load_tokenizer
from torchtrain.errors import UserError
from torchtrain.files import replace_bytes

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 16 << 20
_SAMPLE_FILES = 2000
_FIXED_PIECES = 3 + 256  # unknown, BOS, EOS and the bytes


def trained_tokenizer(sources: Sequence[Source], contents: Sequence[str], vocab_size: int, cache: Cache) -> Tokenizer:
    """`contents` holds a key for what each source's files contain."""
    if vocab_size <= _FIXED_PIECES:
        raise UserError(
            f"a trained tokenizer needs more than {vocab_size} pieces, as it has one for each byte. "
            f"Set tokenizer.vocab_size to at least {_FIXED_PIECES + 1}, or set tokenizer.path."
        )
    for source in sources:
        if source.holds_tokens:
            raise UserError(f"{source.name} holds token ids. Set tokenizer.path to the tokenizer that made them.")
    key = key_of(contents, [source.recipe for source in sources], vocab_size, SAMPLE_BYTES)
    path = cache.root / "tokenizers" / f"{key}.model"
    if not path.exists():
        with claim(path, wait=True):
            if not path.exists():
                sample = [text for source in sources for text in _sample(source, SAMPLE_BYTES // len(sources))]
                logger.info(
                    "Training a tokenizer of up to %d pieces on %.1f MB", vocab_size, sum(map(len, sample)) / 1e6
                )
                replace_bytes(path, _train(sample, vocab_size))
    return load_tokenizer(path)


def _sample(source: Source, budget: int) -> Iterator[str]:
    """The beginnings of files from all over the source, each in proportion to its size."""
    files = source.files[:: -(-len(source.files) // _SAMPLE_FILES)]
    total = sum(file.size for file in files) or 1
    reader = Reader(source.options)
    for file in files:
        left = budget * file.size // total
        with closing(reader.records(file)) as records:
            for record in records:
                turns = record.turns or ()
                text = record.text + TURN_END.join(HEADINGS[turn["role"]] + turn["content"] for turn in turns)
                yield from cut_text(text[: left + 1])
                if (left := left - len(text.encode())) < 0:
                    break


def _train(sample: list[str], vocab_size: int) -> bytes:
    import sentencepiece

    # Each character that the trainer sees gets a piece. Rare ones are left to the bytes, so that merges have room.
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 256):
        codes = np.bincount(np.frombuffer("".join(sample[start : start + 256]).encode("utf-32-le"), "<u4"))
        counts[: len(codes)] += codes
    counts[ord(" ")] = counts.max() + 1  # only its own piece decodes as a space
    by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    rare = by_count[-(-(vocab_size - _FIXED_PIECES) // 2) :].tolist()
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

"""The text that a tokenizer is trained on: a sample of the training sources, without what is held out."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torchtrain.config.degrees import ceil_div
from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.segments import cut_text
from torchtrain.datasets.sources.source import DataFile, Source
from torchtrain.datasets.tokenizer.chat import HEADINGS, TURN_END
from torchtrain.errors import UserError

_SAMPLE_FILES = 2000
_WHOLE_CHARS = 1 << 21  # a cut between documents moves no further than this

Wanted = Callable[[DataFile, int], tuple[int, int]]  # of a file's nth document, the range of characters to take


class TextDocument(NamedTuple):
    start: int  # in the characters of its source
    length: int
    digest: bytes


@dataclass
class Outline:
    """A source's documents, without their text."""

    source: Source
    by_file: dict[str, list[TextDocument]]
    length: int
    has_examples: bool

    @classmethod
    def of(cls, source: Source) -> "Outline":
        outline = cls(source, {}, 0, False)
        for file in source.files:
            documents = outline.by_file[file.path] = []
            for number, text, is_example in _texts(source, file):
                if number == len(documents):
                    start, digest = outline.length, hashlib.sha256()
                    documents.append(TextDocument(start, 0, b""))
                digest.update(text.encode())
                outline.length += len(text)
                outline.has_examples |= is_example
                documents[-1] = TextDocument(start, outline.length - start, digest.digest()[:16])
        return outline

    def documents(self) -> Iterator[TextDocument]:
        return chain.from_iterable(self.by_file.values())

    def cut(self, share: float, *, whole: bool) -> int:
        """Where the last `share` of the characters begins; or with `whole`, the document that has that place."""
        cut = int(self.length * (1 - share))
        if not (whole or self.has_examples):
            return cut
        earliest = max(0, cut - _WHOLE_CHARS)
        return max((each.start for each in self.documents() if earliest < each.start <= cut), default=cut)

    def outside(self, held: dict[bytes, int]) -> Wanted:
        """All but the `held_characters`."""

        def wanted(file: DataFile, number: int) -> tuple[int, int]:
            document = self.by_file[file.path][number]
            return 0, held.get(document.digest, document.length)

        return wanted

    def between(self, start: int, stop: int) -> Wanted:
        def wanted(file: DataFile, number: int) -> tuple[int, int]:
            offset = self.by_file[file.path][number].start
            return start - offset, stop - offset

        return wanted


def held_characters(cuts: Sequence[tuple[Outline, int]]) -> dict[bytes, int]:
    """By its digest, the character from which a document lies after a cut."""
    held: dict[bytes, int] = {}
    for outline, cut in cuts:
        for start, length, digest in outline.documents():
            if start + length > cut:
                held[digest] = min(max(0, cut - start), held.get(digest, length))
    return held


def sample_text(source: Source, budget: int, wanted: Wanted | None = None) -> Iterator[str]:
    """The beginnings of files from all over the source, each in proportion to its size."""
    files = source.files[:: ceil_div(len(source.files), _SAMPLE_FILES)]
    total = sum(file.size for file in files) or 1
    for file in files:
        left, at, last = budget * file.size // total, 0, 0
        for number, text, _ in _texts(source, file):
            if number != last:
                at, last = 0, number
            start, stop = wanted(file, number) if wanted else (at, at + len(text))
            taken = text[max(0, start - at) : max(0, stop - at)]
            at += len(text)
            if taken:
                yield from cut_text(taken[: left + 1])
            left -= len(taken.encode())
            if left < 0:
                break


def holds_ids(source: Source) -> UserError:
    return UserError(f"{source.name} holds token ids. Set tokenizer.path to the tokenizer that made them.")


def _texts(source: Source, file: DataFile) -> Iterator[tuple[int, str, bool]]:
    """Each piece of text, with its document's number in the file, and whether that is an example."""
    number = -1
    with closing(Reader(source.options, source.pairs).records(file)) as records:
        for record in records:
            if record.tokens:
                raise holds_ids(source)
            if not record.continues:
                number += 1
            turns = record.example.turns if record.example else ()
            said = (HEADINGS[turn["role"]] + str(turn.get("content", "")) for turn in turns)
            yield number, record.text + TURN_END.join(said), bool(record.example or record.rejected)

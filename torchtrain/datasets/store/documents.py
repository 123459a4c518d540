"""Records to the segments of their documents: BOS, text and EOS; a conversation's turns; or token ids.

A preference pair is two documents, the chosen side and then the rejected one, each with the prompt.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, repeat

from torchtrain.datasets.readers.examples import Example
from torchtrain.datasets.readers.faults import OTHER_TEMPLATE, BadRecord
from torchtrain.datasets.readers.pairs import shared_length
from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.readers.records import Record
from torchtrain.datasets.readers.tool_calls import with_arguments_as_text
from torchtrain.datasets.segments import Segment, cut_text
from torchtrain.datasets.sources.source import DataFile
from torchtrain.datasets.store.laid_out import LayoutCheck
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.datasets.tokenizer.chat import SPELT_OUT


def segments_of(file: DataFile, reader: Reader, tokenizer: Tokenizer, layout: LayoutCheck) -> Iterator[Segment]:
    text: _Text | None = None  # it ends once the next record shows that it does not go on
    for record in reader.records(file):
        if reader.options.parse_special_tokens is None:
            layout.add(record, file)
        if text and not record.continues:
            yield from text.end()
            text = None
        if record.example or record.tokens or record.rejected:
            if record.example:
                tokenizer.chat  # noqa: B018 (a template that fails on any turns is no fault of this record)
            try:
                yield from (_pair_segments if record.rejected else _example_segments)(record, reader, tokenizer)
            except BadRecord as bad:
                reader.reject(file, bad, record.line)
        else:
            text = text or _Text(reader, tokenizer)
            yield from text.add(record.text)
    if text:
        yield from text.end()


class _Text:
    """A document of plain text, which may come in pieces: BOS where the tokenizer adds one, the text and EOS."""

    def __init__(self, reader: Reader, tokenizer: Tokenizer) -> None:
        self._reader, self._tokenizer = reader, tokenizer
        self._last: Segment | None = None
        self._names_special = False

    def add(self, text: str) -> Iterator[Segment]:
        tokenizer = self._tokenizer
        parses = self._reader.options.parse_special_tokens
        self._names_special = self._names_special or (not parses and bool(tokenizer.special_names.search(text)))
        at = 0
        for start, stop, token in tokenizer.find_specials(text) if parses else ():
            yield from self._append([*filter(None, cut_text(text[at:start])), token])
            at = stop
        yield from self._append(filter(None, cut_text(text[at:])))

    def end(self) -> Iterator[Segment]:
        if self._names_special:
            self._reader.tally.note([SPELT_OUT])
        eos = self._tokenizer.eos_id
        if eos is not None and self._last and self._last.content != eos:
            yield Segment(eos)

    def _append(self, contents: Iterable[str | int]) -> Iterator[Segment]:
        bos = self._tokenizer.document_bos_id
        for content in contents:
            if self._last is None:
                has_bos = bos is not None and content != bos  # a text that names its own gets no second one
                if bos is not None and has_bos:
                    yield Segment(bos, opens=True)
                self._last = Segment(content, opens=not has_bos)
            else:
                goes_on = isinstance(self._last.content, str) or not self._tokenizer.prefix_after_special
                self._last = Segment(content, continues=goes_on and isinstance(content, str))
            yield self._last


def _example_segments(record: Record, reader: Reader, tokenizer: Tokenizer) -> list[Segment]:
    """A conversation or token ids, which the reader's tally then counts."""
    if record.tokens:
        ids, is_target = record.tokens
        if not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
            wrong = next(token for token in ids if not 0 <= token < tokenizer.vocab_size)
            problem = f"input_ids has {wrong}, but the tokenizer's ids run from 0 to {tokenizer.vocab_size - 1}"
            raise BadRecord(problem, "Set tokenizer.path to the tokenizer that made them")
        first, *rest = map(Segment, ids, is_target or repeat(True))
        if is_target is not None:
            reader.tally.examples += 1
        return [first._replace(opens=True), *rest]
    assert record.example
    segments = _turn_segments(record.example, reader, tokenizer)
    reader.tally.examples += 1
    reader.tally.note(dict.fromkeys(record.example.notes))
    return segments


def _pair_segments(record: Record, reader: Reader, tokenizer: Tokenizer) -> list[Segment]:
    """Nothing if the two sides come out the same, as they may once a template has trimmed them."""
    assert record.rejected
    notes = []
    if record.example and record.rejected.example:
        chosen = _turn_segments(record.example, reader, tokenizer)
        rejected = _turn_segments(record.rejected.example, reader, tokenizer)
        notes = record.example.notes + record.rejected.example.notes
    else:
        chosen, rejected = _text_sides([record.text, record.rejected.text], reader, tokenizer)
    if chosen == rejected:
        reader.tally.equal += 1
        return []
    for side in (chosen, rejected):
        if any(segment.opens for segment in side[1:]):
            problem = "the chat template rewrites earlier turns, so a response of several turns is not one text"
            raise BadRecord(problem, OTHER_TEMPLATE)
        if side[0].is_target or not any(segment.is_target for segment in side):
            raise BadRecord("the pair has no prompt before its responses")
    reader.tally.examples += 1
    reader.tally.pairs += 1
    reader.tally.note(dict.fromkeys(notes))
    return chosen + rejected


def _text_sides(texts: list[str], reader: Reader, tokenizer: Tokenizer) -> list[list[Segment]]:
    """The prompt is the tokens that both texts start with, and the rest are targets."""
    sides = []
    for text in texts:
        document = _Text(reader, tokenizer)
        sides.append(list(chain(*tokenizer.encode_segments([*document.add(text), *document.end()]))))
    shared = shared_length(*sides)
    if sides[0][:shared] in ([], [tokenizer.document_bos_id]):
        raise BadRecord("chosen and rejected start differently, and there is no prompt", "Set data.prompt_field")
    return [[Segment(token, i >= shared, opens=i == 0) for i, token in enumerate(ids)] for ids in sides]


def _turn_segments(example: Example, reader: Reader, tokenizer: Tokenizer) -> list[Segment]:
    turns, untrained, variables, notes = example
    lay_out = partial(
        tokenizer.chat.segments,
        all_targets=reader.options.train_on_prompts,
        untrained=untrained,
        variables=variables,
        parse_special_tokens=bool(reader.options.parse_special_tokens),
        may_ignore=reader.options.may_ignore,
        notes=notes,
    )
    try:
        return lay_out(turns)
    except BadRecord:
        if not any("tool_calls" in turn for turn in turns):
            raise
        return lay_out(list(map(with_arguments_as_text, turns)))

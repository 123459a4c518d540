"""JSON Lines, and JSON whose values span lines: an array of records, or objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import IO, Any

import ijson

from torchtrain.datasets.readers.decoding import numbered_lines
from torchtrain.datasets.readers.faults import MAX_RECORD_CHARS, BadRecord, check_text, too_long

_BLOCK_CHARS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_UNESCAPED_QUOTE = re.compile(r'"(?<!\\")')
_USE_LINES = "Fix it, or write it as JSON Lines"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the field {key[:40]!r} has two values")
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique)  # not strict: a tab may be a tab


def is_json_lines(text: IO[str]) -> bool:
    """Goes by the first line, since files of both kinds have both extensions."""
    first_line = text.read(_BLOCK_CHARS).lstrip().partition("\n")[0]
    text.seek(0)
    if len(first_line) > _BLOCK_CHARS // 2:  # its end is not in sight
        return not first_line.startswith("[")
    return not first_line.startswith("[") and not first_line.rstrip().endswith(("{", "[", ","))


def read_json_lines(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each record, or a BadRecord, with its line. A broken line does not spoil the next."""
    for number, line in numbered_lines(text):
        if isinstance(line, BadRecord):
            yield number, line
            continue
        try:
            values = _parse(line, number)  # two, where files without a last line break were joined
        except BadRecord as bad:
            bad.line = number
            values = [bad]
        yield from ((number, value) for value in values)


def read_json(text: IO[str], encoding: str | None) -> Iterator[Any]:
    """Each element of an array, and each value outside one. Raises BadRecord where the syntax is broken."""
    head = text.read(MAX_RECORD_CHARS + 1)
    if len(head) > MAX_RECORD_CHARS:
        return _stream(text, encoding, is_array=head.lstrip().startswith("["))
    # Unlike ijson, json reads the NaN that Python writes, and names the line of a fault.
    return chain.from_iterable(value if isinstance(value, list) else [value] for value in _parse(head, 1))


def _parse(text: str, first_line: int) -> list[Any]:
    """The values that `text` holds one after another."""
    values: list[Any] = []
    at = _next_value(text, 0)
    try:
        while at < len(text):
            if values and text[at] not in "{[":
                raise json.JSONDecodeError("Extra data", text, at)
            value, end = _DECODER.raw_decode(text, at)
            values.append(value)
            at = _next_value(text, end)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        place = f"at {found!a}" if found else "where the text ends, so it may be truncated"
        problem = f"broken JSON ({error.msg.removesuffix(' at')} {place})"
        raise BadRecord(problem, line=first_line + error.lineno - 1) from None
    except RecursionError:
        raise BadRecord("the record is nested too deep") from None
    except ValueError as error:
        raise BadRecord(str(error).partition(";")[0]) from None
    return values


def _next_value(text: str, at: int) -> int:
    between = _BETWEEN_VALUES.match(text, at)
    return between.end() if between else at


def _stream(text: IO[str], encoding: str | None, *, is_array: bool) -> Iterator[Any]:
    """The records of a file that is too large to hold."""
    text.seek(0)
    records = ijson.sendable_list()
    backend = ijson.get_backend("python")  # the others refuse long integers, and make "?" of half a surrogate pair
    parser = backend.items_coro(records, "item" if is_array else "", _Pairs, use_float=True, multiple_values=True)
    chars_since_record = 0
    try:
        for block in iter(lambda: text.read(_BLOCK_CHARS), ""):
            for part in _cut_after_a_string(check_text(block, encoding)):
                parser.send(part.encode())
            chars_since_record = 0 if records else chars_since_record + len(block)
            if chars_since_record > MAX_RECORD_CHARS:
                raise too_long()
            yield from map(_built, records)
            records.clear()
        parser.close()
    except ijson.JSONError as error:
        yield from map(_built, records)
        raise BadRecord(f"broken or truncated JSON ({' '.join(str(error).split())[:200]})", _USE_LINES) from None
    finally:
        with suppress(ijson.JSONError):  # a parser that is left halfway would complain when it is collected
            parser.close()
    yield from map(_built, records)


def _cut_after_a_string(block: str) -> Iterator[str]:
    """ijson keeps all that it has read until a part ends outside a string. One of the last two quotes closes one."""
    cuts = [quote.end() for quote in _UNESCAPED_QUOTE.finditer(block)][-2:]
    return filter(None, (block[start:end] for start, end in pairwise([0, *cuts, len(block)])))


class _Pairs:
    """An object as ijson fills it in, with both values of a field that comes twice."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


def _built(record: Any) -> Any:
    def build(value: Any) -> Any:
        if isinstance(value, _Pairs):
            return _unique([(key, build(item)) for key, item in value.pairs])
        return list(map(build, value)) if isinstance(value, list) else value

    try:
        return build(record)
    except RecursionError:
        return BadRecord("the record is nested too deep")
    except ValueError as error:
        return BadRecord(str(error))

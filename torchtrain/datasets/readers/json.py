"""JSON Lines, a JSON array, or objects one after another, told apart by content and never held whole."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from torchtrain.datasets.readers.decoding import numbered_lines
from torchtrain.datasets.readers.faults import (
    MAX_RECORD_CHARS,
    UNDECODABLE,
    BadRecord,
    too_long,
    too_many_values,
    undecodable,
)

MAX_DEPTH = 100
_BLOCK_CHARS = 1 << 20
_FENCE = r"```\w*+(?!\S)"  # Markdown's, around records that were copied from a page or a chat
_BETWEEN_VALUES = re.compile(rf"(?:[\s,\ufeff\x1a]++|{_FENCE})*+")
# An array; or an object whose first line ends by opening something, or does not close it and has a field below.
_SPANS_LINES = re.compile(r'\s*+(\[|\{.*[\[{] *\n|\{(?!.*\}[ \t]*\n).*+\n\s*+"[^"\n]*+"\s*+:)')
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (twice := [key for key, value in pairs if fields[key] != value]):
        raise ValueError(f"the field {twice[0][:40]!r} has two values")
    return fields


_decode = json.JSONDecoder(strict=False, object_pairs_hook=_unique).raw_decode  # not strict: a tab may be a tab


def read_json(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each record, or a BadRecord, with the line on which it starts."""
    head = text.read(_BLOCK_CHARS)
    return _values(head, text) if _SPANS_LINES.match(head, _skip(head, 0)) else _lines(head, text)


def _lines(head: str, text: IO[str]) -> Iterator[tuple[int, Any]]:
    """JSON Lines, where a broken record cannot spoil the next."""
    *whole, begun = head.split("\n")
    rest = numbered_lines(text, len(whole) + 1)
    _, end = next(rest, (0, ""))
    for number, line in chain(enumerate([*whole, begun + end if isinstance(end, str) else end], 1), rest):
        if isinstance(line, BadRecord):
            yield number, line
            continue
        if bad := too_many_values(line):
            yield number, bad
            continue
        at = _skip(line, 0)
        while at < len(line):  # a line holds two records where files without a last line break were joined
            try:
                value, at = _decode(line, at)
            except (ValueError, RecursionError) as error:
                yield number, _broken(error, number)
                break
            at = _skip(line, at)
            if at < len(line) and line[at] != "{":
                yield number, BadRecord("broken JSON (something follows the record)")
                break
            yield number, _within_depth(value)


def _values(buffer: str, text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Records in an array or one after another, whatever their line breaks."""
    at, line, in_array, ended = 0, 1, False, False
    resume = None  # after a broken record: what the line that begins the next one looks like
    while True:
        if resume and (found := buffer.find(resume, at)) >= 0:
            line, at, resume = line + buffer.count("\n", at, found), found, None
        start = max(at, len(buffer) - len(resume)) if resume else _skip(buffer, at)
        line, at = line + buffer.count("\n", at, start), start
        if at < len(buffer) and not resume:
            if buffer[at] == "[]"[in_array]:
                at, in_array = at + 1, not in_array
                continue
            try:
                value, end = _decode(buffer, at)
            except (ValueError, RecursionError) as error:
                # Where the buffer ends inside the record, the error lies at its end or is a string left open.
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(buffer) - 16 or "Unterm" in error.msg
                )
                crowded = too_many_values(buffer, at) if cut else None
                if ended or not cut or crowded or len(buffer) - at > MAX_RECORD_CHARS:
                    bad = crowded or (too_long(line) if cut and not ended else _broken(error, line, at))
                    bad.line = bad.line or line
                    indent = re.search(r"\n[ \t]*\Z", buffer[max(0, at - 100) : at])
                    if not indent:
                        raise bad from None
                    yield line, bad
                    resume, at = indent[0] + "{", at + 1
                    continue
            else:
                if end < len(buffer) or ended:
                    yield line, too_many_values(buffer, at, end) or _within_depth(value)
                    line, at = line + buffer.count("\n", at, end), end
                    continue
        if ended:
            if in_array or resume:
                raise BadRecord("the file ends before its records do, so it is truncated", "Fetch it again", line=line)
            return
        keep = max(0, at - 100)
        more = text.read(max(_BLOCK_CHARS, len(buffer) - at))  # doubling keeps the retries of a long record linear
        buffer, at, ended = buffer[keep:] + more, at - keep, not more


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_VALUES.match(text, at)
    return match.end() if match else at


def _broken(error: Exception, line: int, start: int = 0) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(_TOO_DEEP, line=line)
    if not isinstance(error, json.JSONDecodeError):
        return BadRecord(str(error).partition(";")[0], line=line)
    line += error.doc.count("\n", start, min(error.pos, len(error.doc.rstrip())))
    if error.doc[error.pos : error.pos + 1] == UNDECODABLE:
        return undecodable(None, line)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return BadRecord(f"broken JSON ({error.msg.removesuffix(' at')}{f' at {found!a}' if found else ''})", line=line)


def _within_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item for item in level if isinstance(item, dict | list)]
        if not nests:
            return value
        level = [inner for nest in nests for inner in (nest.values() if isinstance(nest, dict) else nest)]
    return BadRecord(_TOO_DEEP)

"""Tables with a header row, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from torchtrain.datasets.readers.decoding import numbered_lines
from torchtrain.datasets.readers.faults import MAX_RECORD_CHARS, BadRecord, Tally, too_long
from torchtrain.datasets.readers.records import Layout

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 30
_FENCE = re.compile(r"\s*(```+|~~~+)\w*\s*")  # Markdown's, around a table that was copied from a page or a chat
_STRAY_QUOTES = (
    "a quote is taken as text, since the lines that it would join are whole rows. "
    "Set data.quoted_cells to say whether the file quotes cells"
)

ABOVE_HEADER = object()  # in place of a row, so that it is counted

Line = tuple[int, str | BadRecord]
Row = tuple[int, list[str] | BadRecord]


class _Header(NamedTuple):
    number: int
    cells: list[str]
    delimiter: str
    is_padded: bool  # as in `id, text`

    @property
    def n_names(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_csv(text: IO[str], layout: Layout, quotes: bool | None, tally: Tally) -> Iterator[tuple[int, Any]]:
    """Each row as a dictionary, or a BadRecord, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = numbered_lines(text)
    above: dict[int, str] = {}
    if not (header := _find_header(lines, layout, above)):
        return
    if header.n_names == 1 and (below := next(filter(_is_filled, lines), None)):  # a title may read "Text" too
        if (better := _as_header(below, layout)) and better.n_names > 1 and not better.is_padded:
            above[header.number] = header.cells[0]
            header = better
        else:
            lines = chain([below], lines)
    yield from ((number, ABOVE_HEADER) for number, line in above.items() if not _FENCE.fullmatch(line))
    names = [name.strip() for name in header.cells]
    if twice := [name for name in layout.columns(names) if names.count(name) > 1]:
        raise BadRecord(f"two columns are named {twice[0]!r}", "Rename one", line=header.number)
    named = max(i for i, name in enumerate(names) if name) + 1
    delimiter = header.delimiter
    rows = _rows(lines, header, quotes, tally)
    for number, cells in _inside_fence(rows) if any(map(_FENCE.fullmatch, above.values())) else rows:
        if isinstance(cells, BadRecord):
            yield number, cells
        elif not any(map(str.strip, cells)) or (len(names) > 1 and cells == header.cells):
            continue  # a blank row, or the header again where files were joined
        elif len(cells) < named or any(map(str.strip, cells[len(names) :])):
            problem = f"the row has {len(cells)} cell{'s' * (len(cells) != 1)} and the header {len(names)}"
            yield number, BadRecord(problem, f"Put quotes around a cell that holds {delimiter!r} or a line break")
        else:
            yield number, dict(zip(names, cells, strict=False))


def _find_header(lines: Iterator[Line], layout: Layout, above: dict[int, str]) -> _Header | None:
    """The first line that names the fields to read. None for an empty file. Those before it are added to `above`."""
    likeliest: tuple[list[str], int] = ([], 1)
    for number, line in islice(filter(_is_filled, lines), _TITLE_LINES):
        if isinstance(line, BadRecord):
            raise line
        if header := _as_header((number, line), layout):
            return header
        if line.strip(_DELIMITERS + " \n") and not line.lower().startswith("sep="):  # Excel's hint
            above[number] = line
        for delimiter in _DELIMITERS:
            # For the message: the first line with several cells, which a title is not.
            if len(likeliest[0]) < min(2, len(names := [cell for cell in _cells(line, delimiter) if cell.strip()])):
                likeliest = names, number
    if likeliest[0]:
        raise layout.no_field(*likeliest)
    return None


def _as_header(numbered: Line, layout: Layout) -> _Header | None:
    number, line = numbered
    for delimiter in _DELIMITERS:
        if isinstance(line, str) and layout.recognise(cells := _cells(line, delimiter)):
            is_padded = line.count(f"{delimiter} ") == len(cells) - 1 > 0 and cells == list(map(str.strip, cells))
            # With one column nothing tells the delimiter, and a spreadsheet quotes only its own.
            return _Header(number, cells, delimiter if len(cells) > 1 else _NO_DELIMITER, is_padded)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _is_filled(line: Line) -> bool:
    return isinstance(line[1], BadRecord) or bool(line[1].strip())


def _inside_fence(rows: Iterator[Row]) -> Iterator[Row]:
    for number, cells in rows:
        if isinstance(cells, list) and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
            break
        yield number, cells
    for number, cells in rows:
        if isinstance(cells, BadRecord) or any(map(str.strip, cells)):
            raise BadRecord("text follows the Markdown fence that closes the table", "Remove it", line=number)


def _rows(lines: Iterator[Line], header: _Header, quotes: bool | None, tally: Tally) -> Iterator[Row]:
    """`quotes` says whether a cell may be quoted. None means that it may, but that in TSV a quote may be text too."""
    may_be_text = quotes is None and header.delimiter == "\t"
    again: list[Line] = []
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        length = 0
        while line := again.pop() if again else next(lines, None):
            length = length if taken else 0
            taken.append(line)
            if isinstance(line[1], BadRecord) or (length := length + len(line[1])) > MAX_RECORD_CHARS:
                raise too_long(taken[0][0])
            yield line[1]

    def parse(source: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(source, delimiter=header.delimiter, strict=True, skipinitialspace=header.is_padded)

    def unquoted(line: str) -> list[str]:
        return line.removesuffix("\n").split(header.delimiter)

    def is_row(line: str | BadRecord) -> bool:
        """Whether a line has the header's cells if its quotes are text. An indented line of a cell does not."""
        return isinstance(line, str) and len(cells := unquoted(line)) == len(header.cells) and bool(cells[0].strip())

    def alone(line: str | BadRecord, failure: Exception) -> list[str] | BadRecord:
        if isinstance(line, BadRecord):
            return line
        try:
            return next(parse([line]))
        except csv.Error as error:
            if may_be_text and (is_row(line) or "expected after" in f"{error} {failure}"):
                return unquoted(line)
        fix = 'Write a quote inside a cell as "", or set data.quoted_cells = false if the file quotes none'
        return (
            too_long()
            if isinstance(failure, BadRecord)
            else BadRecord("a quote is not closed where its cell ends", fix)
        )

    if quotes is False:
        yield from ((number, unquoted(line) if isinstance(line, str) else line) for number, line in lines)
        return
    while True:
        try:
            for cells in parse(feed()):
                is_suspect = may_be_text and (len(taken) > 1 or len(cells) < len(header.cells))
                if is_suspect and all(is_row(line) for _, line in filter(_is_filled, taken)):
                    # Two stray quotes have enclosed what are rows of their own.
                    tally.note([_STRAY_QUOTES] * len(taken))
                    yield from ((number, unquoted(str(line))) for number, line in taken)
                else:
                    yield taken[0][0], cells
                taken.clear()
            return
        except (csv.Error, BadRecord) as failure:
            # A stray quote swallowed these lines. A quote that one of them leaves open would fail at the same place,
            # so each is read by itself, which keeps the work linear. The last may begin a valid row of several lines.
            if len(taken) > 1:
                again.append(taken.pop())
            yield from ((number, alone(line, failure)) for number, line in taken)
            taken.clear()

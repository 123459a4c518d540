"""Tables with a header row, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from torchtrain.datasets.readers.decoding import numbered_lines
from torchtrain.datasets.readers.faults import MAX_RECORD_CHARS, BadRecord, Tally, counted
from torchtrain.datasets.readers.records import RecordParser

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 30
_FENCE = re.compile(r"\s*(```+|~~~+)\w*\s*")  # Markdown's, around a table that was copied from a page or a chat
_FIX_QUOTES = 'Write a quote inside a cell as "", or set data.quoted_cells = false if the file quotes none'
_STRAY_QUOTES = (
    "a quote is taken as text, since the lines that it would join are whole rows. "
    "Set data.quoted_cells to say whether the file quotes cells"
)

Line = tuple[int, str]
Row = tuple[int, list[str] | BadRecord]


class _Header(NamedTuple):
    number: int
    cells: list[str]
    delimiter: str
    is_padded: bool  # as in `id, text`

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=self.is_padded)

    def split(self, line: str) -> list[str]:
        """A line's cells, with its quotes as text."""
        return line.removesuffix("\n").split(self.delimiter)


def read_csv(text: IO[str], parser: RecordParser, quoted: bool | None, tally: Tally) -> Iterator[tuple[int, Any]]:
    """Each row as a dictionary, or a BadRecord, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    filled_lines = ((number, line) for number, line in _lines(text) if line.strip(_DELIMITERS).strip())
    top = list(islice(filled_lines, _TITLE_LINES))
    if not top:
        return
    header = _find_header(top, parser)
    above = [line for number, line in top if number < header.number and not line.lower().startswith("sep=")]
    tally.titles += sum(bool(line.strip(_DELIMITERS + " \n")) and not _FENCE.fullmatch(line) for line in above)
    names = [name.strip() for name in header.cells]
    for name in parser.columns(names):
        if names.count(name) > 1:
            raise BadRecord(f"two columns are named {name!r}", "Rename one", line=header.number)
    last_named = max(i for i, name in enumerate(names) if name)

    text.seek(0)
    rows = _rows(islice(_lines(text), header.number, None), header, quoted, tally)
    if any(map(_FENCE.fullmatch, above)):
        rows = _inside_fence(rows)
    for number, cells in rows:
        if isinstance(cells, BadRecord):
            yield number, cells
        elif not _filled(cells) or (len(names) > 1 and cells == header.cells):
            continue  # a blank row, or the header again where files were joined
        elif len(cells) <= last_named or (len(cells) > len(names) and _filled(cells[last_named + 1 :])):
            problem = f"the row has {counted(len(cells), 'cell')} and the header {len(names)}"
            yield number, BadRecord(problem, f"Put quotes around a cell with {header.delimiter!r} or a line break")
        else:
            yield number, dict(zip(names, cells, strict=False))


def _lines(text: IO[str]) -> Iterator[Line]:
    for number, line in numbered_lines(text):
        if isinstance(line, BadRecord):
            raise line
        yield number, line


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _find_header(top: list[Line], parser: RecordParser) -> _Header:
    """The first line that, at one of the delimiters, names the fields to read."""
    candidates = [_as_header(number, line, delimiter) for number, line in top for delimiter in _DELIMITERS]
    headers = [each for each in candidates if parser.recognise(each.cells) and not _is_a_row(each, candidates)]
    if not headers:
        likeliest = next((each for each in candidates if len(_filled(each.cells)) > 1), candidates[0])
        raise parser.no_field(_filled(likeliest.cells), likeliest.number)
    first = headers[0]
    if len(_filled(first.cells)) == 1:  # it may be a title that reads "Text", with the header below it
        below = next((number for number, _ in top if number > first.number), None)
        for each in headers:
            if each.number == below and len(_filled(each.cells)) > 1 and not each.is_padded:
                return each
    return first


def _is_a_row(line: _Header, candidates: list[_Header]) -> bool:
    """Whether it lies within a table, and only has a cell that reads like a field's name, such as "text"."""
    width = len(_filled(line.cells))
    alike = {each.number: each.cells for each in candidates if each.delimiter == line.delimiter}
    alike = {number: cells for number, cells in alike.items() if len(_filled(cells)) == width}
    if width == 1 or line.number - 1 not in alike:
        return False
    # One such line above it may be a title with a comma, unless other rows have its cells in the same columns.
    others = [cells for cells in alike.values() if cells != line.cells]
    is_repeated = any(own and own == cell for cells in others for own, cell in zip(line.cells, cells, strict=False))
    return is_repeated or line.number - 2 in alike


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if len(cells) == 1:  # nothing tells the delimiter, and a spreadsheet quotes only its own
        return _Header(number, cells, _NO_DELIMITER, is_padded=False)
    is_padded = line.count(f"{delimiter} ") == len(cells) - 1 and all(cell == cell.strip() for cell in cells)
    return _Header(number, cells, delimiter, is_padded)


def _inside_fence(rows: Iterator[Row]) -> Iterator[Row]:
    for number, cells in rows:
        if isinstance(cells, list) and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
            break
        yield number, cells
    for number, cells in rows:
        if isinstance(cells, BadRecord) or _filled(cells):
            raise BadRecord("text follows the Markdown fence that closes the table", "Remove it", line=number)


def _rows(lines: Iterator[Line], header: _Header, quoted: bool | None, tally: Tally) -> Iterator[Row]:
    """`quoted` says whether a cell may be quoted. None means that it may, but that in TSV a quote may be text too."""
    if quoted is False:
        yield from ((number, header.split(line)) for number, line in lines)
        return
    quotes_may_be_text = quoted is None and header.delimiter == "\t"
    for row_lines, cells in _parsed_rows(lines, header):
        if cells is None:  # a stray quote swallowed these lines, so each is read by itself
            yield from ((number, _read_alone(line, header, quotes_may_be_text)) for number, line in row_lines)
        elif quotes_may_be_text and _joins_whole_rows(row_lines, cells, header):
            tally.note(_STRAY_QUOTES for _ in row_lines)
            yield from ((number, header.split(line)) for number, line in row_lines)
        else:
            yield row_lines[0][0], cells


def _parsed_rows(lines: Iterator[Line], header: _Header) -> Iterator[tuple[list[Line], list[str] | None]]:
    """The lines that the csv module takes for each row, and the row's cells, or None if its quotes do not match."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            taken.append((number, line))
            yield line

    reader = header.reader(texts())
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        yield taken.copy(), cells
        taken.clear()


def _read_alone(line: str, header: _Header, quotes_may_be_text: bool) -> list[str] | BadRecord:
    try:
        return next(header.reader([line]))
    except csv.Error:
        if quotes_may_be_text:
            return header.split(line)
        return BadRecord("a quote is not closed where its cell ends", _FIX_QUOTES)


def _joins_whole_rows(row_lines: list[Line], cells: list[str], header: _Header) -> bool:
    """Whether two quotes enclose what, without them, are rows or cells of their own. Indented lines are no rows."""
    if len(row_lines) == 1 and len(cells) >= len(header.cells):
        return False
    rows = [header.split(line) for _, line in row_lines if line.strip()]
    return bool(rows) and all(len(row) == len(header.cells) and row[0].strip() for row in rows)

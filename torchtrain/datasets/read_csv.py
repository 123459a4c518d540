"""Tables with a header row, as programs and spreadsheets write them."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from torchtrain.datasets.records import Layout
from torchtrain.datasets.streams import MAX_RECORD_CHARS, BadRecord, numbered_lines, too_long

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 30

Line = tuple[int, str | BadRecord]


class _Header(NamedTuple):
    number: int
    cells: list[str]
    delimiter: str
    is_padded: bool  # as in `id, text`


def read_csv(text: IO[str], layout: Layout) -> Iterator[tuple[int, Any]]:
    """Each row as a dictionary, or a BadRecord, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = numbered_lines(text)
    if not (header := _find_header(lines, layout)):
        return
    names = [name.strip() for name in header.cells]
    if twice := [name for name in layout.columns(names) if names.count(name) > 1]:
        raise BadRecord(f"two columns are named {twice[0]!r}", "Rename one", line=header.number)
    named = max(i for i, name in enumerate(names) if name) + 1
    delimiter = header.delimiter
    for number, cells in _rows(lines, delimiter, header.is_padded):
        if isinstance(cells, BadRecord):
            yield number, cells
        elif not any(map(str.strip, cells)) or (len(names) > 1 and cells == header.cells):
            continue  # a blank row, or the header again where files were joined
        elif len(cells) < named or any(map(str.strip, cells[len(names) :])):
            problem = f"the row has {len(cells)} cell{'s' * (len(cells) != 1)} and the header {len(names)}"
            yield number, BadRecord(problem, f"Put quotes around a cell that holds {delimiter!r} or a line break")
        else:
            yield number, dict(zip(names, cells, strict=False))


def _find_header(lines: Iterator[Line], layout: Layout) -> _Header | None:
    """The first line that names the fields to read, under any delimiter. None for an empty file."""
    likeliest: tuple[list[str], int] = ([], 1)
    filled = ((number, line) for number, line in lines if isinstance(line, BadRecord) or line.strip())
    for number, line in islice(filled, _TITLE_LINES):
        if isinstance(line, BadRecord):
            raise line
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if layout.recognise(cells):
                is_padded = line.count(f"{delimiter} ") == len(cells) - 1 > 0 and cells == list(map(str.strip, cells))
                # With one column nothing tells the delimiter, and a spreadsheet quotes only its own.
                return _Header(number, cells, delimiter if len(cells) > 1 else _NO_DELIMITER, is_padded)
            # For the message: the first line with several cells, which a title is not.
            if len(likeliest[0]) < min(2, len(names := [cell for cell in cells if cell.strip()])):
                likeliest = names, number
    if likeliest[0]:
        raise layout.no_field(*likeliest)
    return None


def _rows(lines: Iterator[Line], delimiter: str, padded: bool) -> Iterator[tuple[int, list[str] | BadRecord]]:
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        length = 0
        while line := again.popleft() if again else next(lines, None):
            length = length if taken else 0
            taken.append(line)
            if isinstance(line[1], BadRecord) or (length := length + len(line[1])) > MAX_RECORD_CHARS:
                raise too_long(taken[0][0])
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=padded):
                yield taken[0][0], cells
                taken.clear()
            return
        except (csv.Error, BadRecord) as error:
            # A stray quote swallows the lines after it, which are read again.
            number, line = taken[0]
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            if isinstance(error, BadRecord) or isinstance(line, BadRecord):
                yield number, too_long(number)
            elif delimiter == "\t" and "expected after" in str(error):  # most TSV has no quoting: a quote is text
                yield number, line.removesuffix("\n").split("\t")
            else:
                yield (
                    number,
                    BadRecord("a quote is not closed where its cell ends", 'Write a quote inside a cell as ""'),
                )

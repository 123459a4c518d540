"""Files to records, whatever their format. This is where a bad record stops the job, or is skipped and counted."""

import io
import lzma
import runpy
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from torchtrain.config.data import ReadOptions
from torchtrain.datasets.read_csv import read_csv
from torchtrain.datasets.read_json import read_json
from torchtrain.datasets.read_text import read_text
from torchtrain.datasets.records import Layout, Record
from torchtrain.datasets.sources import DataFile
from torchtrain.datasets.streams import LFS_POINTER, BadRecord, open_text
from torchtrain.errors import UserError, import_extra


@dataclass
class Tally:
    """What was left out."""

    empty: int = 0
    bad: int = 0
    cut_short: int = 0
    first_bad: str = ""


class Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.tally = Tally()
        self._bytes_before = 0
        self._raw: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        return self._bytes_before + (self._raw.tell() if self._raw and not self._raw.closed else 0)

    def records(self, file: DataFile) -> Generator[Record, None, None]:
        with file.open() as self._raw:
            try:
                if self._raw.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                    raise BadRecord("this is a Git LFS pointer, not the data", "Run git lfs pull")
                yield from self._text(file, self._raw) if file.format == "text" else self._rows(file, self._raw)
            except BadRecord as bad:
                self.reject(file, bad, rest=True)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                self.reject(file, BadRecord(f"the file is truncated or damaged ({error})", "Fetch it again"), rest=True)
        self._bytes_before += file.size

    def reject(self, file: DataFile, bad: BadRecord, line: int | None = None, *, rest: bool = False) -> None:
        line = bad.line or line
        place = f"{file.path}, {'row' if file.format == 'parquet' else 'line'} {line}" if line else file.path
        if not self.options.skip_bad_records:
            skipped = "it" if not rest else "the rest of the file" if line else "what cannot be read"
            mend = f"{bad.mend}, or set data.skip_bad_records = true to skip {skipped}"
            raise UserError(f"{place}: {bad.problem}. {mend}.") from None
        self.tally.bad += not rest
        self.tally.cut_short += rest
        self.tally.first_bad = self.tally.first_bad or f"{place}: {bad.problem}. {bad.mend}"

    def _text(self, file: DataFile, raw: io.BufferedReader) -> Iterator[Record]:
        continues = False
        for piece in read_text(stream := open_text(raw, self.options.encoding), self.options.encoding):
            if isinstance(piece, BadRecord):
                self.reject(file, piece)
            else:
                yield Record(piece, continues=continues)
                continues = True
        stream.close()
        self.tally.empty += not continues

    def _rows(self, file: DataFile, raw: io.BufferedReader) -> Iterator[Record]:
        layout = Layout(self.options)
        rows: Iterator[tuple[int, Any]]
        if file.format == "topics":
            rows = enumerate(runpy.run_path(file.path)["topics"].values(), 1)
        elif file.format == "parquet":
            rows = _read_parquet(raw, layout)
        elif file.format == "csv":
            rows = read_csv(open_text(raw, self.options.encoding), layout)
        else:
            rows = read_json(open_text(raw, self.options.encoding))
        for line, row in rows:
            try:
                if isinstance(row, BadRecord):
                    raise row
                record = layout.record(row, line)
            except BadRecord as bad:
                self.reject(file, bad, line)
                continue
            if record is None:
                self.tally.empty += 1
            else:
                yield record


def _read_parquet(raw: io.BufferedReader, layout: Layout) -> Iterator[tuple[int, Any]]:
    arrow = import_extra("pyarrow", "hf", "A Parquet file")
    parquet = import_extra("pyarrow.parquet", "hf", "A Parquet file")
    try:
        table = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(256, columns=layout.columns(table.schema_arrow.names), use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise BadRecord(f"the file is truncated, damaged or not Parquet ({error})", "Fetch it again") from None

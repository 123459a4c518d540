"""Parquet tables, a few rows and only the needed columns at a time."""

import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from torchtrain.datasets.readers.compression import decompressed
from torchtrain.datasets.readers.faults import BadRecord, damaged, too_many_values
from torchtrain.datasets.readers.records import Layout
from torchtrain.errors import import_extra

BATCH_ROWS = 256


def read_parquet(raw: io.BufferedReader, layout: Layout) -> Iterator[tuple[int, Any]]:
    """Each row as a dictionary, with its number."""
    parquet = import_extra("pyarrow.parquet", "hf", "A Parquet file")

    def batches(file: IO[bytes]) -> Iterator[Any]:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        yield from table.iter_batches(BATCH_ROWS, columns=layout.columns(table.schema_arrow.names), use_threads=False)

    with seekable(raw) as file:  # Parquet is read from its end
        yield from rows_of(batches(file))


@contextmanager
def seekable(raw: io.BufferedReader) -> Iterator[IO[bytes]]:
    """The file, or a temporary copy of its content if it is compressed."""
    if (stream := decompressed(raw)) is raw:
        yield raw
        return
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file


def rows_of(batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """The numbered rows of pyarrow's record batches."""
    from pyarrow import ArrowException

    try:
        yield from enumerate((row for batch in batches for row in _rows(batch)), 1)
    except (ArrowException, UnicodeError) as error:
        raise damaged(error) from None
    except BadRecord:
        raise
    except (ValueError, OverflowError) as error:  # such as a time beside a nested text, in nanoseconds
        raise BadRecord(f"a value has no counterpart in Python ({error})") from None


def _rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for column in batch.schema:
        # A whole column of JSON objects may be meant as text. Where it holds turns, they are parsed as a CSV cell is.
        if restore := _unquoted if _is_json(column.type) else _restorer(column.type):
            for row in rows:
                if row[column.name] is not None:
                    row[column.name] = restore(row[column.name])
    return rows


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """What gives a value of this Arrow type back as it was before it went into a table. None if it is so already.

    A table gives each object the fields of all, so a tool call would get every other tool's arguments, as nulls.
    `datasets` avoids that by storing such objects as JSON text.
    """
    from pyarrow import types

    if _is_json(kind):
        return _from_json
    if types.is_struct(kind):
        inner = {field.name: _restorer(field.type) or (lambda value: value) for field in kind}
        return lambda fields: {name: inner[name](value) for name, value in fields.items() if value is not None}
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and (restore := _restorer(kind.value_type)):
        return lambda items: [None if item is None else restore(item) for item in items]
    return None


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _from_json(text: str) -> Any:
    if bad := too_many_values(text):
        raise bad
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _unquoted(text: str) -> Any:
    return _from_json(text) if text.startswith('"') else text

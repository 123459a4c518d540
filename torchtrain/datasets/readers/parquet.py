"""Parquet tables, a few rows and only the needed columns at a time."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from torchtrain.datasets.readers.compression import decompressed
from torchtrain.datasets.readers.faults import BadRecord, damaged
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
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (ArrowException, UnicodeError) as error:
        raise damaged(error) from None
    except BadRecord:
        raise
    except (ValueError, OverflowError) as error:  # such as a time beside a nested text, in nanoseconds
        raise BadRecord(f"a value has no counterpart in Python ({error})") from None

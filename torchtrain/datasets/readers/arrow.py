"""Arrow files, as `datasets` writes them in `save_to_disk`, or in Arrow's own file format."""

import io
from collections.abc import Iterator
from typing import Any

from torchtrain.datasets.readers.parquet import BATCH_ROWS, rows_of, seekable
from torchtrain.datasets.readers.records import Layout
from torchtrain.errors import import_extra


def read_arrow(raw: io.BufferedReader, layout: Layout) -> Iterator[tuple[int, Any]]:
    """Each row as a dictionary, with its number."""
    ipc = import_extra("pyarrow.ipc", "hf", "An Arrow file")

    def batches(file: Any) -> Iterator[Any]:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        table = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        columns = layout.columns(table.schema.names)
        for batch in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
            batch.validate(full=True)  # the format has no checksum, and a damaged offset would crash the process
            yield from (batch.select(columns).slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

    with seekable(raw) as file:
        yield from rows_of(batches(file))

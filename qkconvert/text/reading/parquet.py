"""Read Parquet a few rows at a time."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from io import BufferedIOBase

from ...errors import InputError, first_line
from .columns import columns_to_read
from .rows import Record

_BATCH_ROWS = 32
_BUFFER_BYTES = 1 << 18  # without a buffer size, pyarrow loads a whole row group


def parquet_records(stream: BufferedIOBase, name: str) -> Iterator[Record]:
    if not isinstance(stream, gzip.GzipFile):
        yield from _records(stream, name)
        return
    with tempfile.TemporaryFile() as unpacked:  # Parquet is read by seeking, and gzip seeks by starting over
        shutil.copyfileobj(stream, unpacked)
        yield from _records(unpacked, name)


def _records(stream: BufferedIOBase, name: str) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        columns = columns_to_read(file.schema_arrow.names, name)
        batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield f"{name}, row {number}", record
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = f"{name} is damaged or is not Parquet ({first_line(error)})."
        raise InputError(cause, "Download or export it again.") from None

"""Rows in Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from swe2_trl.errors import InputError
from swe2_trl.tables import records
from swe2_trl.tables.records import Records, match_columns


def read_parquet(path: Path, columns: Sequence[str], keep_others: bool) -> Records:
    """The rows as plain Python values. Without `keep_others`, only `columns` are read from disk."""
    return Records("row", enumerate(_rows(path, columns, keep_others), 1))


def _rows(path: Path, columns: Sequence[str], keep_others: bool) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path) as file:
            _check_size(path, file.metadata)
            wanted = list(match_columns(file.schema_arrow.names, columns, str(path)).values())
            for batch in file.iter_batches(batch_size=8192, columns=None if keep_others else wanted):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({str(error)!r}). Write it again.") from error


def _check_size(path: Path, metadata: Any) -> None:
    unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    if metadata.num_rows > records.MAX_ROWS or unpacked > records.MAX_FILE_BYTES:
        raise InputError(
            f"{path} unpacks to {metadata.num_rows:,} rows and {unpacked:,} bytes. The limit is "
            f"{records.MAX_ROWS:,} rows and {records.MAX_FILE_BYTES:,} bytes, so use a sample of it."
        )

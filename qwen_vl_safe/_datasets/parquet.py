"""Parquet, read and written a few rows at a time."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from qwen_vl_safe._datasets.arrow_rows import rows_of
from qwen_vl_safe._datasets.findings import CleanSelection, Copy, CopyFormat
from qwen_vl_safe._datasets.rows import Row, with_copies
from qwen_vl_safe.errors import BackendUnavailableError, RequestError

MAGIC = b"PAR1"
_BATCH_ROWS = 64
_READ_BUFFER_BYTES = 1 << 20
# Within what ChatDataset reads where it lies, with room for one more batch.
_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 16 << 20, 1000


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise BackendUnavailableError(
            "reading Parquet needs pyarrow: pip install pyarrow"
        ) from error
    return pyarrow


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self._path, self._metadata = path, None
        _pyarrow()

    @property
    def _arrow(self) -> Any:
        return _pyarrow()

    def _open(self) -> Any:
        try:
            return self._arrow.parquet.ParquetFile(
                self._path,
                metadata=self._metadata,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
            )
        except (self._arrow.ArrowException, OSError) as error:
            raise RequestError(f"{self._path} is not a readable Parquet file: {error}") from error

    def batches(self, wanted: Callable[[str], bool] | None = None) -> Iterator[Any]:
        with self._open() as file:
            columns = None if wanted is None else list(filter(wanted, file.schema_arrow.names))
            for group in range(file.num_row_groups):
                try:
                    yield from file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
                except (self._arrow.ArrowException, OSError) as error:
                    raise self._corrupt(group, error) from error

    def row_groups(self) -> list[tuple[int, int]]:
        """The rows and the uncompressed bytes of each. The footer is kept for ``row_group``."""
        with self._open() as file:
            self._metadata = metadata = file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def row_group(self, number: int) -> Any:
        with self._open() as file:
            try:
                return file.read_row_group(number, use_threads=False)
            except (self._arrow.ArrowException, OSError) as error:
                raise self._corrupt(number, error) from error

    def checksum(self) -> int:
        """That of the footer, which has the size and the extremes of each column of each group."""
        with self._path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            size = int.from_bytes(file.read(4), "little")
            file.seek(-8 - size, os.SEEK_END)
            return zlib.crc32(file.read(size))

    def _corrupt(self, group: int, error: Exception) -> RequestError:
        return RequestError(f"row group {group} of {self._path} is corrupt: {error}")

    def rows(self, columns: Callable[[str], bool] | None = None) -> Iterator[Row]:
        return (row for batch in self.batches(columns) for row in rows_of(batch))

    def entries(self) -> Iterator[Row]:
        return self.rows()

    def count(self) -> int:
        with self._open() as file:
            return int(file.metadata.num_rows)

    def write(self, out: IO[bytes], selection: CleanSelection, form: CopyFormat) -> None:
        with self._open() as file:
            schema = file.schema_arrow
        first, held, held_bytes = 0, [], 0
        with self._arrow.parquet.ParquetWriter(out, schema) as writer:
            for batch in self.batches():
                kept = [selection.keeps(first + row) for row in range(len(batch))]
                held.append(self._with_copies(batch, first, selection).filter(kept))
                first, held_bytes = first + len(batch), held_bytes + held[-1].nbytes
                if held_bytes > _ROW_GROUP_BYTES or sum(map(len, held)) >= _ROW_GROUP_ROWS:
                    writer.write_table(self._arrow.Table.from_batches(held, schema))
                    held, held_bytes = [], 0
            writer.write_table(self._arrow.Table.from_batches(held, schema))

    def _with_copies(self, batch: Any, first: int, selection: CleanSelection) -> Any:
        """The batch with its repaired copies put in. Columns that do not change stay in Arrow."""
        copies = [
            Copy((copy.address[0], row, *copy.address[1:]), copy.path)
            for row in range(len(batch))
            for copy in selection.copies.get(first + row, ())
        ]
        names = {copy.address[0] for copy in copies}
        changed = with_copies({name: batch[name].to_pylist() for name in names}, copies)
        columns = [
            self._column(changed[each.name], each.type) if each.name in names else column
            for each, column in zip(batch.schema, batch.columns, strict=True)
        ]
        return self._arrow.RecordBatch.from_arrays(columns, schema=batch.schema)

    def _column(self, values: list[object], kind: Any) -> Any:
        """pyarrow cannot build an extension type, such as JSON, inside a list or an object."""
        return self._arrow.array(values, self._without_extensions(kind)).cast(kind)

    def _without_extensions(self, kind: Any) -> Any:
        arrow = self._arrow
        if isinstance(kind, arrow.BaseExtensionType):
            return self._without_extensions(kind.storage_type)
        if arrow.types.is_struct(kind):
            return arrow.struct([f.with_type(self._without_extensions(f.type)) for f in kind])
        if isinstance(kind, (arrow.ListType, arrow.LargeListType, arrow.FixedSizeListType)):
            return arrow.list_(self._without_extensions(kind.value_type))
        return kind

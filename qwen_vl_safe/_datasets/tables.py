"""Opens a file of records in whichever format it has."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qwen_vl_safe._datasets.csv_files import CsvFile, is_csv
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.parquet import MAGIC, ParquetFile
from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe.errors import RequestError, is_machine_fault, summary_of

TableFile = ParquetFile | TextFile

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Refuses a file that cannot be read, unless the machine is at fault."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        if is_machine_fault(error):
            raise
        raise RequestError(f"cannot read {what} ({summary_of(error)})") from error


def open_table(path: Path) -> TableFile:
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if head.startswith(MAGIC):
        return ParquetFile(path)
    # Among other shards, these would pass for a few bad records, or for none.
    if head == _LFS_POINTER:
        raise RequestError(f"{path} is only a Git LFS pointer; fetch it with `git lfs pull`")
    table = CsvFile(path) if is_csv(path) else TextFile(path)
    if path.suffix.lower() == ".parquet" and next(table.rows(), Row()).value is None:
        raise RequestError(f"{path} is not a Parquet file; its download may have failed")
    return table

"""Opens a file of records in whichever format it has."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qwen_vl_safe._datasets.csv_files import CsvFile, is_csv
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.parquet import MAGIC, ParquetFile
from qwen_vl_safe.errors import RequestError, is_machine_fault, summary_of

TableFile = ParquetFile | TextFile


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
        if file.read(4) == MAGIC:
            return ParquetFile(path)
    return CsvFile(path) if is_csv(path) else TextFile(path)

"""Opens a file of records in whichever format it has."""

from __future__ import annotations

from pathlib import Path

from qwen_vl_safe._datasets.csv_files import CsvFile, is_csv
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.parquet import MAGIC, ParquetFile

TableFile = ParquetFile | TextFile


def open_table(path: Path) -> TableFile:
    with path.open("rb") as file:
        if file.read(4) == MAGIC:
            return ParquetFile(path)
    return CsvFile(path) if is_csv(path) else TextFile(path)

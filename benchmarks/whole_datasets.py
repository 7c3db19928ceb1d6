"""What a large packed dataset costs to start: python -m benchmarks.whole_datasets

Each record has one JPEG, a question of 5 to 25 words and an answer of 5 to 120. JSON names one of
20,000 files. Parquet holds an image of its own in each row, in row groups of 100 as ``datasets``
writes them. Those images have about 3 kB, so that a million fit on a disk; the last table has
images of 100 kB. Every time is CPU time, with that of the counting processes. It needs Linux.
"""

from __future__ import annotations

import argparse
import io
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoProcessor

from examples import tiny_qwen
from qwen_vl_safe import ChatDataset
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._datasets.random_access import FileRows

FILES, SHARD_ROWS, GROUP_ROWS, PACK_TOKENS = 20_000, 10_000, 100, 4096
PACKS_LOADED, ROWS_READ = 20, 2000
MOST_COUNT_MS, MOST_START_SHARE, MOST_MB, FREE_BYTES_A_RECORD = 0.6, 1 / 20, 200, 50
WORDS = " ".join(topics.values()).split()  # Python's own manual


@cache
def jpegs(large: bool = False) -> list[bytes]:
    """Sixteen of different sizes: up to 480x360, or about 640x480 and noisy."""
    chance, images = np.random.default_rng(0), []
    for number in range(16):
        size = (600 + 8 * number, 480) if large else (240 + 16 * number, 180 + 12 * number)
        detail = (240, 320, 3) if large else (2, 2, 3)
        image = Image.fromarray(chance.integers(0, 256, detail, np.uint8)).resize(size)
        image.save(buffer := io.BytesIO(), "JPEG", quality=60)
        images.append(buffer.getvalue())
    return images


def records(count: int, image_of: Callable[[int], object]) -> Iterator[dict[str, object]]:
    chance = random.Random(0)
    prose = [word for word in WORDS if re.fullmatch(r"\w+[,.]?", word)]

    def words(most: int) -> str:
        start = chance.randrange(len(prose) - most)
        return " ".join(prose[start : start + chance.randint(5, most)])

    for number in range(count):
        question = {"from": "human", "value": f"<image>\n{words(25)}?"}
        turns = [question, {"from": "gpt", "value": words(120)}]
        yield {"id": str(number), "image": image_of(number), "conversations": turns}


def json_texts(folder: Path, count: int) -> Iterator[str]:
    for number in range(min(count, FILES)):
        (folder / f"{number}.jpg").write_bytes(jpegs()[number % 16])
    named = records(count, lambda number: f"{number % FILES}.jpg")
    return (json.dumps(each, ensure_ascii=False) for each in named)


def write_lines(folder: Path, count: int) -> Path:
    with (path := folder / "train.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(f"{text}\n" for text in json_texts(folder, count))
    return path


def write_array(folder: Path, count: int) -> Path:
    texts = json_texts(folder, count)
    with (path := folder / "train.json").open("w", encoding="utf-8") as file:
        file.write("[" + next(texts).replace("?", "\N{CAT}"))  # which widens a whole text in Python
        file.writelines(f", {text}" for text in texts)
        file.write("]")
    return path


def write_shards(folder: Path, count: int, large: bool = False) -> Path:
    def embedded(number: int) -> object:  # the ending keeps Parquet from storing it once for all
        return {"bytes": jpegs(large)[number % 16] + b"%d" % number, "path": None}

    rows = records(count, embedded)
    for first in range(0, count, SHARD_ROWS):
        shard = pa.Table.from_pylist(list(islice(rows, SHARD_ROWS)))
        path = folder / f"train-{first // SHARD_ROWS:05}.parquet"
        pq.write_table(shard, path, GROUP_ROWS, compression="none" if large else "snappy")
    return folder


WRITERS = {"jsonl": write_lines, "parquet": write_shards, "json": write_array}


class Start(NamedTuple):
    cpu_s: float
    written_bytes: int
    peak_bytes: int  # above that of a process which has made one sample


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def forget_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def start(path: Path, cache_folder: Path, model: str | None, pack_to: int | None) -> Start:
    """Makes the dataset, as a rank does, and then loads some items from all over it."""
    os.environ["XDG_CACHE_HOME"] = str(cache_folder)
    processor = AutoProcessor.from_pretrained(model) if model else tiny_qwen.make_processor()
    ChatDataset(list(records(1, lambda _: {"bytes": jpegs()[0]})), processor, compact=True)[0]
    before, written = forget_peak(), psutil.Process().io_counters().write_chars
    began = sum(os.times()[:4])
    dataset = ChatDataset(path, processor, pack_to=pack_to, compact=True)
    cpu_s = sum(os.times()[:4]) - began
    written = psutil.Process().io_counters().write_chars - written
    for index in np.linspace(0, len(dataset) - 1, PACKS_LOADED, dtype=int):
        dataset[index]
    return Start(cpu_s, written, memory("VmHWM") - before)


def in_new_process(work: Callable[..., Any], *arguments: object) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.whole_datasets"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def rows_for(form: str, count: int, model: str | None) -> Iterator[tuple[str, str, str, bool]]:
    """What was measured, its figure, its target, and whether that is met."""
    pack_to = None if form == "json" else PACK_TOKENS  # it counts as JSON Lines does
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as kept:
        path = WRITERS[form](Path(data), count)
        first, other = (in_new_process(start, path, kept, model, pack_to) for _ in range(2))
        kept_mb = sum(each.stat().st_size for each in Path(kept).glob("*/*")) / 1e6
    if pack_to is not None:
        count_ms, share = 1000 * first.cpu_s / count, other.cpu_s / first.cpu_s
        yield "Counting a record", f"{count_ms:.2f} ms", "0.6 ms", count_ms <= MOST_COUNT_MS
        figure = f"{other.cpu_s:.1f} s, 1/{1 / share:.0f} of the count"
        yield "Another rank's start", figure, "1/20", share <= MOST_START_SHARE
    figure = f"{other.written_bytes / 1e6:.0f} MB; {kept_mb:.0f} MB for the machine"
    yield "Disk for each rank", figure, "none", other.written_bytes < 10_000  # of its log
    peak_mb = (max(first.peak_bytes, other.peak_bytes) - FREE_BYTES_A_RECORD * count) / 1e6
    yield "Peak memory past 50 bytes a record", f"{peak_mb:.0f} MB", "200 MB", peak_mb <= MOST_MB


def reading(path: Path, is_shuffled: bool) -> str:
    before = forget_peak()
    rows = FileRows(path)
    order = list(range(len(rows)))
    if is_shuffled:
        random.Random(0).shuffle(order)
    began = time.process_time()
    for number in order[:500]:
        rows[number]
    each_ms = 1000 * (time.process_time() - began) / 500
    return f"{each_ms:.2f} ms, {(memory('VmHWM') - before) / 1e6:.0f} MB"


def reading_rows() -> Iterator[tuple[str, str, str]]:
    for large, count in ((False, SHARD_ROWS), (True, ROWS_READ)):
        with tempfile.TemporaryDirectory() as data:
            (path,) = write_shards(Path(data), count, large).iterdir()
            times = [in_new_process(reading, path, shuffled) for shuffled in (False, True)]
        size = f"{np.mean(list(map(len, jpegs(large)))) / 1000:.0f} kB"
        yield size, times[0], times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--processor", help="a real one's folder; the tiny one knows only bytes")
    given = parser.parse_args()
    for count in given.sizes:
        for form in given.formats:
            measured = rows_for(form, count, given.processor)
            rows = [(*texts, "met" if is_met else "MISSED") for *texts, is_met in measured]
            heading = (f"{count:,} records, {form}", "Measured", "Target", "")
            print(*table(heading, rows), "", sep="\n", flush=True)
    if "parquet" in given.formats:
        heading = ("A row of Parquet, with an image of", "In order", "Shuffled")
        print(*table(heading, list(reading_rows())), sep="\n")


if __name__ == "__main__":
    main()

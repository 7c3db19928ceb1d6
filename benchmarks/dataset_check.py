"""How `check --quick` scales with the number of records: python -m benchmarks.dataset_check"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._request.geometry import Size

SMALL_RUN, FILES = 20_000, 20_000
MISSING_EVERY = 100


def write_dataset(folder: Path, records: int) -> Path:
    with (path := folder / f"{records}.jsonl").open("w") as out:
        for number in range(records):
            name = f"{number % FILES}.jpg" if number % MISSING_EVERY else "absent.jpg"
            turns = [{"from": "human", "value": "<image>\nWhat is this?"}]
            out.write(json.dumps({"image": name, "conversations": turns}) + "\n")
    return path


def measure(path: Path) -> tuple[float, int]:
    """Wall seconds with start-up, and the peak memory of the command and its workers."""
    command = [sys.executable, "-m", "qwen_vl_safe", "check", str(path), "--quick"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, "--report", f"{path}.report"], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):  # it ended between the two looks
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        time.sleep(0.1)
    if process.returncode != 1:
        raise SystemExit(
            f"the check should find the missing files, but it exited {process.returncode}"
        )
    return time.perf_counter() - start, peak


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        synthetic.texture(Size(240, 320)).save(folder / "0.jpg")
        data = (folder / "0.jpg").read_bytes()
        for number in range(1, FILES):
            (folder / f"{number}.jpg").write_bytes(data)
        for records in (SMALL_RUN, 10 * SMALL_RUN):
            seconds, peak = measure(write_dataset(folder, records))
            rows.append(
                (f"{records:,}", f"{seconds:.1f}", f"{records / seconds:,.0f}", peak // 10**6)
            )
    print(*table(("Records", "Seconds", "Images a second", "Peak MB"), rows), sep="\n")


if __name__ == "__main__":
    main()

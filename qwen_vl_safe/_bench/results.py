"""A benchmark run as versioned JSON and as a Markdown table."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qwen_vl_safe import __version__
from qwen_vl_safe._bench.dataloader import Throughput
from qwen_vl_safe._bench.workload import Entry, Result
from qwen_vl_safe._resize.resizer import describe_resizing
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options

# Version 2 adds Result.warm and Entry.cold_cpu_s, whose defaults are true of version 1.
_FORMAT, _VERSION = "qwen-vl-safe-bench", 2
_LIBRARIES = (
    "torch",
    "av",
    "pillow",
    "numpy",
    "torchcodec",
    "decord",
    "opencv-python-headless",
    "qwen-vl-utils",
    "transformers",
)


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = {
        name: found.version
        for name in _LIBRARIES
        for found in importlib.metadata.distributions(name=name)
    }
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": usable_cores(),
        "resizing": describe_resizing(Options(kernels=True)),
        "versions": {"python": platform.python_version(), "qwen-vl-safe": __version__, **versions},
    }


@dataclass
class Run:
    machine: dict[str, Any] = field(default_factory=describe_machine)
    results: list[Result] = field(default_factory=list)
    dataloader: list[Throughput] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # a suite's own figures

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}) + "\n")

    @classmethod
    def load(cls, path: Path) -> Run:
        stored = json.loads(path.read_text())
        if stored.get("format") != _FORMAT or stored.get("version") not in range(1, _VERSION + 1):
            raise RequestError(f"{path} is not a benchmark result of version {_VERSION} or earlier")
        results = [
            Result(**{**each, "entries": [Entry(**entry) for entry in each["entries"]]})
            for each in stored["results"]
        ]
        rates = [Throughput(**each) for each in stored["dataloader"]]
        return cls(stored["machine"], results, rates, stored["extras"])

    def setting(self) -> str:
        machine = self.machine
        versions = ", ".join(f"{name} {each}" for name, each in machine["versions"].items())
        resizing = f" Resizing: {machine['resizing']}." if "resizing" in machine else ""
        return f"{machine['cpu']}, {machine['cores']} cores; {versions}.{resizing}"

    def markdown(self) -> str:
        lines = [self.setting()]
        for result in self.results:
            lines += _result_lines(result)
        if self.dataloader:
            lines += ["", f"### DataLoader: {self.dataloader[0].workload}", ""]
            rows = [
                (r.contender, r.workers, r.threads, f"{r.samples_per_s:.2f}")
                for r in self.dataloader
            ]
            lines += table(("Contender", "Workers", "Threads", "Samples/s"), rows)
        return "\n".join(lines) + "\n"


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(heading), *[[str(cell) for cell in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]


def _result_lines(result: Result) -> Iterator[str]:
    frames, _, height, width = result.shape
    conditions = f"{result.threads} thread(s), {'warm' if result.warm else 'cold'} memory"
    yield f"\n### {result.workload}: {frames} x {width}x{height}, {conditions}\n"
    heading = (
        "Contender",
        "CPU s (range)",
        "Wall s (range)",
        "Frames/s",
        "Speed-up",
        "Cold CPU s",
        "Peak MB",
        "Error mean/max",
    )
    yield from table(heading, [_row(result, entry) for entry in result.timed()])
    yield ""
    for mode, stages in result.stages_s.items():
        yield f"- Stages, {mode}: " + ", ".join(
            f"{name} {s * 1000:.0f} ms" for name, s in stages.items()
        )
    yield from (f"- {e.contender}: no speed; {e.problem}" for e in result.entries if e.problem)


def _row(result: Result, entry: Entry) -> tuple[str, ...]:
    speed_up = result.speed_up(entry.contender)
    return (
        entry.contender + (f" ({entry.variant})" if entry.variant else ""),
        f"{entry.cpu:#.3g} ({min(entry.cpu_s):#.3g}-{max(entry.cpu_s):#.3g})",
        f"{entry.wall:#.3g} ({min(entry.wall_s):#.3g}-{max(entry.wall_s):#.3g})",
        f"{result.shape[0] / entry.wall:.1f}",
        "" if speed_up is None else f"{speed_up:.2f}x",
        "" if entry.cold_cpu_s is None else f"{entry.cold_cpu_s:#.3g}",
        "" if entry.peak_bytes is None else f"{entry.peak_bytes / 1e6:.0f}",
        "" if entry.mean_error is None else f"{entry.mean_error:.2f} / {entry.max_error:.0f}",
    )

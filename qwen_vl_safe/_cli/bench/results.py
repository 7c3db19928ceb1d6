"""A benchmark run as versioned JSON, as a Markdown table and as a bar chart."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import re
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qwen_vl_safe import __version__
from qwen_vl_safe._cli.bench.contenders import FAST, OURS
from qwen_vl_safe._cli.bench.measure import Throughput
from qwen_vl_safe._cli.bench.workload import INPUTS, Measurement, Result
from qwen_vl_safe._cli.terminal import counted
from qwen_vl_safe._image.resize import describe_resizing
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe.errors import BackendUnavailableError, RequestError
from qwen_vl_safe.options import Options

_WIDTH = 100  # columns
# What each of these words in a contender's name means.
_LEGEND = {
    "fast": '"fast" is resize="fast".',
    "tolerant": '"tolerant" adds a frame_tolerance_s of half the sampling interval.',
    "peer": "A peer is a hand-written loop over that library.",
    "floor": "The floor only opens the file and decodes it.",
}
_COLUMNS_LEGEND = (
    "Speed-up is in CPU time, over qwen_vl_utils (upstream) with its faster reader. Spread is how "
    "far the rounds differ. A cold call gets fresh memory. Error is the mean and the largest "
    "distance, in levels of 255, from a video decoded front to back or from upstream's image. "
    "Photos are not turned by EXIF here, since upstream does not turn them."
)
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


_PEER = "peer"
_SERIES = {
    OURS: ("default (identical output)", "#2166ac"),
    INPUTS + OURS: ("to model inputs (identical)", "#1b9e77"),
    FAST: ('resize="fast"', "#67b8de"),
    _PEER: ("best hand-written peer", "#b5b5b5"),
}
_BAR = 0.27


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
            Result(**{**each, "entries": [Measurement(**entry) for entry in each["entries"]]})
            for each in stored["results"]
        ]
        rates = [Throughput(**each) for each in stored["dataloader"]]
        return cls(stored["machine"], results, rates, stored["extras"])

    def setting(self) -> str:
        machine = self.machine
        versions = ", ".join(f"{name} {each}" for name, each in machine["versions"].items())
        resizing = f" Resizing: {machine['resizing']}." if "resizing" in machine else ""
        return f"{machine['cpu']}, {machine['cores']} cores; {versions}.{resizing}"

    def verdict(self) -> str:
        """One line on the default mode. It speaks only of what both sides loaded rightly."""
        compared = [result for result in self.results if result.speed_up(OURS)]
        if not compared:
            return "No verdict: it needs qwen_vl_utils (the `bench` extra) and matching pixels."
        gain = statistics.geometric_mean(result.speed_up(OURS) or 1 for result in compared)
        verdict = f"qwen_vl_safe is {gain:.1f} times as fast as qwen_vl_utils"
        if len(compared) < len(self.results):
            verdict += f" on {len(compared)} of {len(self.results)} paths"
        elif len(compared) > 1:
            verdict += f" over {len(compared)} paths"
        ours = [entry for result in compared for entry in result.timed() if entry.contender == OURS]
        theirs = [result.baseline(OURS) for result in compared]
        if all(entry and entry.max_error == 0 for entry in (*ours, *theirs)):
            verdict += ", with the same pixels"
        return f"{verdict}."

    def markdown(self) -> str:
        lines = [self.verdict()]
        for result in self.results:
            lines += _result_lines(result)
        if self.dataloader:
            lines += ["", _wrapped(f"### DataLoader: {self.dataloader[0].workload}"), ""]
            rows = [
                (r.contender, r.workers, r.threads, f"{r.samples_per_s:.2f}")
                for r in self.dataloader
            ]
            lines += table(("Contender", "Workers", "Threads", "Samples/s"), rows)
        names = " ".join(entry.contender for each in self.results for entry in each.timed())
        notes = [note for word, note in _LEGEND.items() if word in names]
        lines += ["", _wrapped(" ".join([_COLUMNS_LEGEND, *notes])), "", _wrapped(self.setting())]
        return "\n".join(lines) + "\n"


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(heading), *[[str(cell) for cell in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]


def _result_lines(result: Result) -> Iterator[str]:
    frames, _, height, width = result.shape
    memory = "warm" if result.warm else "cold"
    conditions = f"{counted(result.threads, 'thread')}, {memory} memory"
    yield from (
        "",
        _wrapped(f"### {result.workload}: {frames} x {width}x{height}, {conditions}"),
        "",
    )
    heading = (
        "Contender",
        "CPU ms",
        "Spread",
        "Wall ms",
        "Speed-up",
        "Cold ms",
        "Peak MB",
        "Error",
    )
    yield from table(heading, [_row(result, entry) for entry in result.timed()])
    notes = [f"{e.contender} is timed as {e.variant!r}" for e in result.timed() if e.variant]
    for mode, stages in result.stages_s.items():
        if mode == "exact" or result.entry(FAST):
            times = (f"{name} {_milliseconds(seconds)} ms" for name, seconds in stages.items())
            notes.append(f"Our stages, {mode}: {', '.join(times)}")
    notes += [f"{e.contender}: no speed; {e.problem}" for e in result.entries if e.problem]
    yield ""
    yield from (_wrapped(f"- {note}", "  ") for note in notes)


def _row(result: Result, entry: Measurement) -> tuple[str, ...]:
    speed_up = result.speed_up(entry.contender)
    return (
        entry.contender,
        _milliseconds(entry.cpu),
        f"{(max(entry.cpu_s) - min(entry.cpu_s)) / max(entry.cpu, 1e-9):.0%}",
        _milliseconds(entry.wall),
        "" if speed_up is None else f"{speed_up:.2f}x",
        "" if entry.cold_cpu_s is None else _milliseconds(entry.cold_cpu_s),
        "" if entry.peak_bytes is None else f"{entry.peak_bytes / 1e6:.0f}",
        "" if entry.mean_error is None else f"{entry.mean_error:.2f} / {entry.max_error:.0f}",
    )


def _milliseconds(seconds: float) -> str:
    decimals = 1 if seconds < 0.1 else 0
    return f"{seconds * 1000:.{decimals}f}"


def draw_chart(results: Sequence[Result], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BackendUnavailableError(
            "the chart needs matplotlib: pip install matplotlib"
        ) from error
    against_upstream = all(result.fastest("upstream") for result in results)
    figure = Figure((8.5, 1.3 + 0.5 * len(results)), layout="constrained")
    axes = figure.subplots()
    rows = [_speed_ups(result, against_upstream) for result in results]
    for name, (label, colour) in _SERIES.items():
        bars = {
            number + (list(row).index(name) - (len(row) - 1) / 2) * _BAR: row[name]
            for number, row in enumerate(rows)
            if name in row
        }
        if bars:
            drawn = axes.barh(list(bars), list(bars.values()), _BAR, label=label, color=colour)
            axes.bar_label(drawn, fmt=" %.1fx", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [textwrap.fill(result.workload, 40, max_lines=2) for result in results]
    axes.set_yticks(range(len(results)), labels, parse_math=False)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.margins(x=0.08)
    over = "qwen_vl_utils with its faster reader" if against_upstream else "the default mode"
    axes.set_xlabel(f"Speed-up in CPU time over {over}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _speed_ups(result: Result, against_upstream: bool) -> dict[str, float]:
    """The bars for one row of the chart. Only three fit, so fast mode's is the first to go."""
    found = {}
    for name in _SERIES:
        entry = result.fastest(name) if name == _PEER else result.entry(name)
        base = result.baseline(name) if against_upstream else result.entry(OURS)
        if entry and base:
            found[name] = base.cpu / entry.cpu
    if len(found) > 3:
        del found[FAST]
    return found

"""The speed-up of each mode, as a bar chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from qwen_vl_safe._bench.contenders import FAST, OURS
from qwen_vl_safe._bench.workload import Result
from qwen_vl_safe.errors import BackendUnavailableError

_SERIES = (
    (OURS, "default (identical output)", "#2166ac"),
    (FAST, 'resize="fast"', "#67b8de"),
    ("peer", "best hand-written peer", "#b5b5b5"),
)
_BAR = 0.27


def draw(results: Sequence[Result], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BackendUnavailableError(
            "the chart needs matplotlib: pip install matplotlib"
        ) from error
    baseline = "upstream" if all(result.fastest("upstream") for result in results) else OURS
    figure = Figure((8.5, 1.3 + 0.55 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, label, colour) in enumerate(_SERIES, -1):
        rows, speeds = [], []
        for row, result in enumerate(results):
            entry = result.fastest(name) if name == "peer" else result.entry(name)
            base = result.entry(OURS) if baseline == OURS else result.fastest(baseline)
            if entry and base:
                rows.append(row + offset * _BAR)
                speeds.append(base.cpu / entry.cpu)
        axes.bar_label(
            axes.barh(rows, speeds, _BAR, label=label, color=colour), fmt=" %.1fx", size=8
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.workload for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.margins(x=0.08)
    over = "qwen_vl_utils with its faster reader" if baseline == "upstream" else "the default mode"
    axes.set_xlabel(f"Speed-up in CPU time over {over}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)

"""The speed-up of each mode, as a bar chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from qwen_vl_safe._bench.contenders import FAST, OURS
from qwen_vl_safe._bench.workload import INPUTS, Result
from qwen_vl_safe.errors import BackendUnavailableError

_PEER = "peer"
_SERIES = {
    OURS: ("default (identical output)", "#2166ac"),
    INPUTS + OURS: ("to model inputs (identical)", "#1b9e77"),
    FAST: ('resize="fast"', "#67b8de"),
    _PEER: ("best hand-written peer", "#b5b5b5"),
}
_BAR = 0.27


def draw(results: Sequence[Result], path: Path) -> None:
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
    axes.set_yticks(range(len(results)), [result.workload for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.margins(x=0.08)
    over = "qwen_vl_utils with its faster reader" if against_upstream else "the default mode"
    axes.set_xlabel(f"Speed-up in CPU time over {over}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _speed_ups(result: Result, against_upstream: bool) -> dict[str, float]:
    """At most three, which is what a row has room for. Fast mode gives way."""
    found = {}
    for name in _SERIES:
        entry = result.fastest(name) if name == _PEER else result.entry(name)
        base = result.baseline(name) if against_upstream else result.entry(OURS)
        if entry and base:
            found[name] = base.cpu / entry.cpu
    if len(found) > 3:
        del found[FAST]
    return found

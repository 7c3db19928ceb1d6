"""A run's tables as the docs show them: python -m benchmarks.tables [RESULTS] [--publish]"""

from __future__ import annotations

import argparse
import re
import textwrap
from pathlib import Path

from benchmarks import targets
from benchmarks.model_inputs import ONE_THREAD, TRANSFORMERS
from benchmarks.workloads import LONG, RANGES
from qwen_vl_safe._cli.bench.contenders import FAST, OURS, PLAIN, TOLERANT
from qwen_vl_safe._cli.bench.results import Run, draw_chart, table
from qwen_vl_safe._cli.bench.workload import INPUTS, Measurement, Result

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/figures.md"
CHART = ROOT / "docs/benchmark.png"


def shown(run: Run) -> list[Result]:
    return [each for each in run.results if each.threads == 1 and each.workload not in RANGES]


def sections(run: Run) -> dict[str, str]:
    """By the name that marks each one's place in the page."""
    paired = {each.workload: each for each in run.results if each.threads == 2}
    tables = {
        "loading": table(
            ("Workload", "Upstream, ms", "Default", "Fast", "No kernels", "Best peer", "Floor"),
            [row for result in shown(run) for row in _loading(result)],
        ),
        "inputs": table(
            ("Workload", "Upstream and processor, ms", "`prepare_inputs`", "transformers alone"),
            [_inputs(result) for result in shown(run) if result.entry(INPUTS + OURS)],
        ),
        "memory": table(
            ("Workload", "Output, MB", "Ours beyond it", "Upstream beyond it", "Two threads"),
            [_memory(each, paired.get(each.workload)) for each in shown(run) if each.entry(OURS)],
        ),
        "targets": table(targets.HEADING, list(targets.rows(run))),
    }
    setting = textwrap.fill(run.setting(), 110, break_on_hyphens=False)
    return {"setting": setting, **{name: "\n".join(lines) for name, lines in tables.items()}}


def _loading(result: Result):
    peer = result.fastest("peer")
    names = (OURS, FAST, PLAIN, peer.contender if peer else "peer")
    gains = (_gain(result, name) for name in names)
    yield result.workload, _milliseconds(result, OURS), *gains, _gain_at_floor(result)
    if result.workload == LONG:
        yield "The same, with a tolerance", "", _gain(result, TOLERANT), "", "", "", ""


def _inputs(result: Result):
    gains = (_gain(result, INPUTS + name) for name in (OURS, TRANSFORMERS))
    return result.workload, _milliseconds(result, INPUTS + OURS), *gains


def _memory(result: Result, paired: Result | None):
    ours = result.entry(OURS)
    one, two = (paired and paired.entry(name) for name in (OURS + ONE_THREAD, OURS))
    return (
        result.workload,
        f"{ours.output_bytes / 1e6:.0f}",
        *map(_beyond_output, (ours, result.baseline(OURS))),
        f"{one.wall / two.wall:.1f}" if one and two else "",
    )


def _milliseconds(result: Result, contender: str) -> str:
    base = result.baseline(contender)
    return f"{base.cpu * 1000:,.{int(base.cpu < 0.1)}f}" if base else ""


def _gain(result: Result, contender: str) -> str:
    speed_up = result.speed_up(contender)
    return f"{speed_up:.1f}" if speed_up else ""


def _gain_at_floor(result: Result) -> str:
    """The default mode's gain on a video file, if only opening and decoding took any time.

    Their share is timed frame by frame inside one load, so that noise falls on all stages alike.
    On a long clip the other stages take less time than two separate loads differ by.
    """
    stages, speed_up = result.stages_s.get("exact", {}), result.speed_up(OURS)
    if "index" not in stages or not speed_up:
        return ""
    return f"{speed_up * sum(stages.values()) / (stages['index'] + stages['decode']):.1f}"


def _beyond_output(entry: Measurement | None) -> str:
    if entry is None or entry.peak_bytes is None:
        return ""
    return f"{max(0, entry.peak_bytes - entry.output_bytes) / 1e6:.0f}"


def publish(run: Run) -> None:
    """Replaces what stands between <!-- NAME --> and <!-- end --> in the page, and the chart."""
    texts = sections(run)
    page = re.sub(
        r"(<!-- (\w+) -->).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n\n{texts[found[2]]}\n\n{found[3]}",
        PAGE.read_text(),
        flags=re.DOTALL,
    )
    PAGE.write_text(page)
    draw_chart(shown(run), CHART)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("build/bench/results.json"))
    parser.add_argument("--publish", action="store_true", help="write them into the docs")
    arguments = parser.parse_args()
    run = Run.load(arguments.results)
    print("\n\n".join(sections(run).values()))
    if arguments.publish:
        publish(run)


if __name__ == "__main__":
    main()

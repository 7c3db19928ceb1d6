"""The project's speed and memory targets, held against a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from benchmarks.model_inputs import ONE_THREAD
from benchmarks.workloads import H264, LISTS, LONG, OTHER_CODECS, PHOTOS, RANGES, SHORT
from qwen_vl_safe._cli.bench.contenders import FAST, FLOOR, OURS, TOLERANT
from qwen_vl_safe._cli.bench.results import Run
from qwen_vl_safe._cli.bench.workload import INPUTS

HEADING = ("Work", "Target", "Measured", "Met")
AT_720P = (*H264[:2], *OTHER_CODECS, LONG)
NOISE = 1.05  # on video and most images, fast mode runs the very same code as the default


class NotMeasuredError(Exception):
    """A workload or contender was not in the run."""


def verdict(
    work: str, target: float, value: float, bound: str = "at least", unit: str = "x"
) -> tuple[str, str, str, str]:
    met = value >= target if bound == "at least" else value <= target
    return work, f"{bound} {target:g}{unit}", f"{value:.3g}{unit}", "yes" if met else "NO"


def rows(run: Run) -> Iterator[tuple[str, str, str, str]]:
    results = {(result.workload, result.threads): result for result in run.results}

    def measured(value):
        if value is None:
            raise NotMeasuredError
        return value

    def result(name: str, threads: int = 1):
        return measured(results.get((name, threads)))

    def entry(name: str, contender: str = OURS, threads: int = 1):
        return measured(result(name, threads).entry(contender))

    def gain(names: Sequence[str], contender: str = OURS, over: str | None = None):
        return lambda: geometric_mean(
            measured(result(name).speed_up(contender, over)) for name in names
        )

    def cost(names: Sequence[str], contender: str, base: str, summary: Callable):
        return lambda: summary([entry(n, contender).cpu / entry(n, base).cpu for n in names])

    def two_threads() -> float:
        return geometric_mean(
            entry(name, OURS + ONE_THREAD, 2).wall / entry(name, OURS, 2).wall for name in LISTS
        )

    def extra_megabytes() -> float:
        return max(measured(entry(n).peak_bytes) - entry(n).output_bytes for n in AT_720P) / 1e6

    def longer_file() -> float:
        return entry(RANGES[1]).cpu / entry(RANGES[0]).cpu

    at_least = [
        ("Short video, over the best peer", 1.2, gain(SHORT, over="peer")),
        ("JPEG lists", 3.2, gain(LISTS)),
        ("Single JPEG photos", 2.5, gain(PHOTOS)),
        ("To model inputs: short video", 1.9, gain(SHORT, INPUTS + OURS)),
        ("To model inputs: JPEG lists", 3.2, gain(LISTS, INPUTS + OURS)),
        ("To model inputs: photos", 2.8, gain(PHOTOS, INPUTS + OURS)),
        ("Two threads on JPEG lists, wall time", 1.7, two_threads),
        ("10 minutes, with a tolerance", 12.0, gain([LONG], TOLERANT)),
    ]
    at_most = [
        ("Short video, cost over the floor", 1.15, "x", cost(SHORT, OURS, FLOOR, geometric_mean)),
        ("Short video, cost over the floor, worst", 1.25, "x", cost(SHORT, OURS, FLOOR, max)),
        (
            "Fast mode's cost over the default, worst",
            NOISE,
            "x",
            cost(LISTS + PHOTOS, FAST, OURS, max),
        ),
        ("Peak memory beyond the output, 720p", 40, " MB", extra_megabytes),
        ("5 s range, file ten times as long", 1.5, "x", longer_file),
        ("Import, beyond torch", 0.3, " s", lambda: measured(run.extras.get("import_s"))),
    ]
    checks = [(work, "at least", target, "x", figure) for work, target, figure in at_least]
    checks += [(work, "at most", *rest) for work, *rest in at_most]
    for work, bound, target, unit, figure in checks:
        try:
            value = figure()
        except NotMeasuredError:
            yield work, f"{bound} {target:g}{unit}", "not measured", ""
        else:
            yield verdict(work, target, value, bound, unit)

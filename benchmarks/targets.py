"""The project's speed and memory targets, held against a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks.workloads import H264, LISTS, LONG, OTHER_CODECS, RANGES, STILL, THREADED
from qwen_vl_safe._bench.contenders import FAST, ONE_THREAD, OURS, TOLERANT
from qwen_vl_safe._bench.results import Run

SHORT = (*H264, *OTHER_CODECS)
AT_720P = (*H264[:2], *OTHER_CODECS, LONG)


def rows(run: Run) -> Iterator[tuple[str, str, str, str]]:
    results = {(result.workload, result.threads): result for result in run.results}

    def entry(name: str, contender: str = OURS, threads: int = 1):
        return results[name, threads].entry(contender)

    def speed_ups(names: Sequence[str], contender: str, over: str = "upstream") -> list[float]:
        return [results[name, 1].speed_up(contender, over) for name in names]

    def mean(*arguments):
        return lambda: geometric_mean(speed_ups(*arguments))

    def two_threads() -> list[float]:
        return [
            entry(name, OURS + ONE_THREAD, 2).wall / entry(name, OURS, 2).wall for name in THREADED
        ]

    def extra_megabytes() -> float:
        return max(entry(name).peak_bytes - entry(name).output_bytes for name in AT_720P) / 1e6

    at_least = [
        ("H.264, default, geometric mean", 2.0, mean(H264, OURS)),
        ("Other codecs, default, geometric mean", 2.0, mean(OTHER_CODECS, OURS)),
        ("Short files, default, worst", 1.5, lambda: min(speed_ups(SHORT, OURS))),
        ("H.264, fast, geometric mean", 2.7, mean(H264, FAST)),
        ("Other codecs, fast, geometric mean", 2.7, mean(OTHER_CODECS, FAST)),
        ("Short files, fast, worst", 1.5, lambda: min(speed_ups(SHORT, FAST))),
        ("Short files, fast, over the best peer", 1.2, mean(SHORT, FAST, "peer")),
        ("JPEG lists, default, geometric mean", 1.8, mean(LISTS, OURS)),
        ("JPEG lists, fast, geometric mean", 4.0, mean(LISTS, FAST)),
        ("Photo, fast", 2.5, mean([STILL], FAST)),
        ("10 minutes, default", 1.4, mean([LONG], OURS)),
        ("10 minutes, fast with tolerance", 12.0, mean([LONG], TOLERANT)),
        ("Two threads, wall time, geometric mean", 1.6, lambda: geometric_mean(two_threads())),
    ]
    at_most = [
        (
            "5 s range, file ten times as long",
            1.5,
            "x",
            lambda: entry(RANGES[1]).cpu / entry(RANGES[0]).cpu,
        ),
        ("Peak memory beyond the output, 720p", 100, " MB", extra_megabytes),
        ("Import, beyond torch", 0.3, " s", lambda: run.extras["import_s"]),
    ]
    checks = [(work, "at least", target, "x", figure) for work, target, figure in at_least]
    checks += [(work, "at most", *rest) for work, *rest in at_most]
    for work, bound, target, unit, figure in checks:
        try:
            value = figure()
        except (KeyError, TypeError, AttributeError):  # a workload or contender was not in the run
            yield work, f"{bound} {target:g}{unit}", "not measured", ""
        else:
            met = value >= target if bound == "at least" else value <= target
            yield work, f"{bound} {target:g}{unit}", f"{value:.3g}{unit}", "yes" if met else "NO"

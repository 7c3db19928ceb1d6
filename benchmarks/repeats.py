"""What reuse gains in RL and evaluation, and what it costs in fine-tuning, in CPU time.

    python -m benchmarks.repeats [ROW...] [--rounds N]

It uses the environments of TRL and ms-swift that `make hosts` leaves in $HOST_ENVS. As in
``benchmarks.hosts``, the two sides take turns on one core, once their tensors have proved equal.
Each round begins with nothing held, so its first load of each file counts. Memory is warm, as in
`make bench`, unless $GLIBC_TUNABLES is set.
"""

import argparse
import importlib
import os
import resource
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import host_jobs, host_media, hosts, repeat_jobs
from benchmarks.repeated_media import made
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime import process_cache

MOST_SLOWER, MOST_MORE_MB = 0.03, 64
# With one arena, since those of threads give large blocks back to the system whatever is set.
WARM_MEMORY = ":".join(
    f"glibc.malloc.{each}" for each in ("mmap_max=0", "trim_threshold=8000000000", "arena_max=1")
)
IMPORTS = {"trl": "trl.trainer.grpo_trainer", "swift": "swift.template"}


def photos():
    def write(path, number):
        synthetic.texture(Size(1200, 1600), number).save(path, quality=90)

    return [made(hosts.MEDIA / f"2mp{n}.jpg", partial(write, number=n)) for n in range(3)]


def clips(seconds):
    def write(path):
        frames = synthetic.footage(host_media.CLIP, 30 * seconds)
        synthetic.encode(path, frames, 30, settings={"preset": "veryfast"})

    return [made(hosts.MEDIA / f"{seconds}s.mp4", write)]


class Row(NamedTuple):
    title: str
    environment: str
    job: Callable
    files: Callable
    target: float | None  # None: it has no repeats, and is compared with reuse_bytes=0


ROWS = {
    "trl": Row("TRL's GRPO, by path", "trl", repeat_jobs.trl_grpo, photos, 8),
    "trl-column": Row(
        "TRL's GRPO, an `Image` column",
        "trl",
        partial(repeat_jobs.trl_grpo, as_column=True),
        photos,
        8,
    ),
    "swift": Row(
        "ms-swift's GRPO, a 5 s clip", "swift", repeat_jobs.swift_grpo, partial(clips, 5), 10
    ),
    "verl": Row(
        "verl's calls, a 5 s clip", "swift", repeat_jobs.verl_rollouts, partial(clips, 5), 6
    ),
    "questions": Row(
        "Three questions on a 20 s video",
        "swift",
        repeat_jobs.three_questions,
        partial(clips, 20),
        5,
    ),
    "fine-tuning": Row(
        "Fine-tuning with no repeats",
        "trl",
        repeat_jobs.fine_tuning,
        lambda: host_media.records(hosts.MEDIA, host_media.MIX, None),
        None,
    ),
}


def set_up(row, inputs, is_ours):
    if is_ours:
        del os.environ["QWEN_VL_SAFE_REUSE_BYTES"]
    if is_ours or row.target is None:
        import qwen_vl_safe

        qwen_vl_safe.install(hosts="all")
    epoch = row.job(inputs)

    def from_nothing():
        process_cache.clear()
        return epoch()

    return epoch if row.target is None else from_nothing


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(row, rounds):
    inputs = list(map(str, row.files()))
    rounds *= 3 if row.target is None else 1  # a few percent take longer to see
    times, peaks = hosts.take_turns(row.title, partial(set_up, row, inputs), rounds, peak_mb)
    theirs, ours = (
        1000 * statistics.median(each) / len(inputs) for each in zip(*times, strict=True)
    )
    gain = statistics.median(other / own for other, own in times)
    if row.target is None:
        slower, more_mb = 1 / gain - 1, peaks[1] - peaks[0]
        result = f"{slower:+.1%} time, {more_mb:+.0f} MB"
        target = f"{MOST_SLOWER:.0%}, {MOST_MORE_MB} MB"
        is_met = slower <= MOST_SLOWER and more_mb <= MOST_MORE_MB
    else:
        result, target, is_met = f"{gain:.1f} times", f"{row.target}", gain >= row.target
    verdict = "yes" if is_met else "NO"
    return f"| {row.title} | {theirs:.0f} | {ours:.0f} | {result} | {target} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3, help="those timed on each side")
    parser.add_argument("--here", choices=IMPORTS, help=argparse.SUPPRESS)
    parser.add_argument("--table", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    rows = [ROWS[name] for name in arguments.rows or ROWS]
    if arguments.here:
        hosts.keep_to_one_core()
        importlib.import_module(IMPORTS[arguments.here])
        host_media.write_model(host_jobs.MODEL)
        lines = [
            measure(row, arguments.rounds) for row in rows if row.environment == arguments.here
        ]
        arguments.table.write_text("".join(f"{line}\n" for line in lines))
        return
    os.environ.setdefault("GLIBC_TUNABLES", WARM_MEMORY)
    hosts.MEDIA.mkdir(parents=True, exist_ok=True)
    for row in rows:
        row.files()
    print("| Work | Without, ms a file | With, ms | Result | Target | Met |")
    print("|---|--:|--:|--:|--:|---|")
    for name in dict.fromkeys(row.environment for row in rows):
        flags = [*sys.argv[1:], "--here", name]
        print(hosts.table_from(name, __spec__.name, flags), end="", flush=True)


if __name__ == "__main__":
    main()

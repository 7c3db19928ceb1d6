"""How much sooner each trainer's data path ends under `run`, in CPU time.

    python -m benchmarks.hosts [HOST...] [--rounds N] [--only KIND] [--photos DIR]

It uses the environments that `make hosts` leaves in $HOST_ENVS, with this checkout's package, and
the folder of qwen-vl-finetune that $QWEN_VL_FINETUNE names. Each side is a fork of one process that
has imported the trainer. The two take turns on one core, after an epoch in which their batches must
prove equal.
"""

import argparse
import gc
import hashlib
import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import host_jobs, host_media
from benchmarks.repeated_media import made

ROOT = Path(__file__).resolve().parents[1]
MEDIA = ROOT / "build" / "bench-media" / "hosts"
ENVIRONMENTS = Path(os.environ.get("HOST_ENVS", ".venv-hosts")).absolute()
IMAGES = ("web", "photos", "screenshots")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


class Row(NamedTuple):
    title: str
    job: Callable
    kinds: tuple[str, ...] = tuple(host_media.MIX)
    is_cached: bool = False


class Host(NamedTuple):
    environment: str
    module: str  # the slow import, which the two sides share
    rows: list[Row]


HOSTS = {
    "swift": Host("swift", "swift.template", [Row("ms-swift", host_jobs.swift)]),
    "llamafactory": Host(
        "llamafactory",
        "llamafactory.data",
        [
            Row("LLaMA-Factory", host_jobs.llamafactory),
            Row("LLaMA-Factory, clips from the cache", host_jobs.llamafactory, ("clips",), True),
        ],
    ),
    "trl": Host(
        "trl",
        "trl.trainer.sft_trainer",
        [
            Row("TRL, image paths", host_jobs.trl, IMAGES),
            Row("TRL, an `Image` column", partial(host_jobs.trl, as_column=True), IMAGES),
        ],
    ),
    "qwen-vl-finetune": Host(
        "trl", "qwenvl.train.argument", [Row("qwen-vl-finetune", host_jobs.qwen_vl_finetune)]
    ),
    "lerobot": Host(
        "lerobot", "lerobot.datasets.lerobot_dataset", [Row("LeRobot", host_jobs.lerobot, ())]
    ),
}


def digest(value):
    if isinstance(value, Mapping):
        return {key: digest(value[key]) for key in value}
    if hasattr(value, "numpy"):
        return value.dtype, value.shape, hashlib.sha256(value.numpy().tobytes()).hexdigest()
    return repr(value)


def set_up(row, inputs, adapted):
    if adapted:
        import qwen_vl_safe

        os.environ["QWEN_VL_SAFE_LEDGER"] = "ledger"
        if row.is_cached:
            os.environ["QWEN_VL_SAFE_CACHE_DIR"] = "cache"
        qwen_vl_safe.install(hosts="all")
    return row.job(inputs)


def run_side(make_epoch, last_word, parent):
    epoch = make_epoch()
    parent.send([digest(batch) for batch in epoch()])
    gc.freeze()  # or a full collection, which walks all of transformers, lands in some round
    while parent.recv():
        start = time.process_time()
        for _ in epoch():
            pass
        parent.send(time.process_time() - start)
    parent.send(last_word())


def take_turns(title, make_epoch, rounds, last_word=lambda: None):
    """Each round's seconds for ``make_epoch(False)`` and ``(True)``, and each side's last word."""
    forking, sides = multiprocessing.get_context("fork"), []
    for adapted in (False, True):
        ours, theirs = forking.Pipe()
        forking.Process(
            target=run_side, args=(partial(make_epoch, adapted), last_word, theirs)
        ).start()
        theirs.close()
        sides.append(ours)

    def ask(side, goes_on):
        side.send(goes_on)
        return side.recv()

    try:
        if sides[0].recv() != sides[1].recv():
            sys.exit(f"{title}: the batches differ under `run`")
        times = [[ask(side, True) for side in sides] for _ in range(rounds)]
        return times, [ask(side, False) for side in sides]
    finally:
        for process in multiprocessing.active_children():
            process.terminate()
            process.join()


def measure(row, inputs, rounds):
    times, _ = take_turns(row.title, partial(set_up, row, inputs), rounds)
    samples = len(inputs) if row.kinds else host_jobs.ROBOT_SAMPLES
    own, adapted = (1000 * statistics.median(each) / samples for each in zip(*times, strict=True))
    gains = [own / adapted for own, adapted in times]
    gain = f"{statistics.median(gains):.2f} ({min(gains):.2f}-{max(gains):.2f})"
    stored = sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())
    note = f", {stored / len(set(inputs)) / 1e6:.1f} MB a clip" if row.is_cached else ""
    return f"| {row.title}{note} | {own:.1f} | {adapted:.1f} | {gain} |"


def keep_to_one_core():
    if hasattr(os, "sched_setaffinity"):  # as in a DataLoader worker, no library gets a second core
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def measure_here(host, arguments):
    """In the trainer's environment, and in an empty folder."""
    keep_to_one_core()
    importlib.import_module(host.module)
    if any(row.kinds for row in host.rows):
        host_media.write_model(host_jobs.MODEL)
    for row in host.rows:
        kinds = [kind for kind in row.kinds if arguments.only in (None, kind)]
        if not row.kinds:
            inputs = made(MEDIA / "robot", host_media.write_robot_dataset)
        elif not (inputs := host_media.records(MEDIA, kinds, arguments.photos)):
            continue
        with arguments.table.open("a") as table:
            print(measure(row, inputs, arguments.rounds), file=table)


def measure_in_environment(name, photos):
    paths, flags = [], [*sys.argv[1:], "--here", name]
    if name == "qwen-vl-finetune":
        if "QWEN_VL_FINETUNE" not in os.environ:
            return "| qwen-vl-finetune | | | $QWEN_VL_FINETUNE is not set |\n"
        paths = [ENVIRONMENTS / name, Path(os.environ["QWEN_VL_FINETUNE"]).absolute()]
    if photos:  # again, since the child starts in another folder
        flags += ["--photos", photos.absolute()]
    return table_from(HOSTS[name].environment, __spec__.name, flags, paths)


def table_from(environment, module, flags, more_paths=()):
    """What the module writes to its ``--table``, run in that environment and an empty folder."""
    python, paths = ENVIRONMENTS / environment / "bin" / "python", [ROOT, *more_paths]
    with tempfile.TemporaryDirectory() as folder:
        (table := Path(folder, "table.md")).touch()
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
        variables |= {"HF_HOME": folder, "MODELSCOPE_CACHE": folder, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [python, "-m", module, *flags, "--table", table],
            cwd=folder,
            env={**os.environ, **OFFLINE, **variables},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return table.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("hosts", nargs="*", metavar="HOST", help=f"of {', '.join(HOSTS)}")
    parser.add_argument("--rounds", type=int, default=3, help="the epochs timed on each side")
    parser.add_argument("--only", choices=host_media.MIX, help="one kind of media")
    parser.add_argument("--photos", type=Path, help="take the JPEGs from this folder")
    parser.add_argument("--here", choices=HOSTS, help=argparse.SUPPRESS)
    parser.add_argument("--table", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        measure_here(HOSTS[arguments.here], arguments)
        return
    if unknown := set(arguments.hosts) - set(HOSTS):
        parser.error(f"no such host: {', '.join(sorted(unknown))}")
    MEDIA.mkdir(parents=True, exist_ok=True)
    host_media.records(MEDIA, host_media.MIX, arguments.photos)
    print("| Trainer | Its own, ms a record | Under `run`, ms | Times as fast (range) |")
    print("|---|--:|--:|--:|")
    for name in arguments.hosts or HOSTS:
        print(measure_in_environment(name, arguments.photos), end="", flush=True)


if __name__ == "__main__":
    main()

"""PNGs, and photos for other model families: python -m benchmarks.pictures [--pngs DIR]

Each figure is a ratio of median CPU times on one thread with warm memory. The two sides run in
processes of their own, take turns, and must give the same bits.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Sequence
from multiprocessing.pool import Pool
from pathlib import Path

import numpy as np
import qwen_vl_utils
import torch
import transformers
from PIL import Image

import qwen_vl_safe
from benchmarks import model_inputs, targets, workloads
from benchmarks.photos import pngs_in
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.worker import keep_memory_warm
from qwen_vl_safe._cli.bench.workload import Workload, options_for

FAMILIES = ("Glm4v", "Ernie4_5_VLMoe", "PaddleOCRVL", "HunYuanVL", "Ovis2_5", "VideoLlama3")
WARM_BYTES = 1 << 30
LEAST_SAMPLE_S = 0.03  # a shorter call is repeated

qwen_processor = functools.cache(workloads.make_processor)


@functools.cache
def image_processor(family: str):
    return getattr(transformers, f"{family}ImageProcessor")()


# The kinds of work. Those that ignore ``is_ours`` differ by ``install``, as they do under `run`.


def load(is_ours: bool, path: str):
    if is_ours:
        return qwen_vl_safe.fetch_image({"image": path}, 16, options=options_for(1))
    return qwen_vl_utils.fetch_image({"image": path}, 16)


def to_inputs(is_ours: bool, path: str):
    workload = Workload(path, {"image": path})
    if is_ours:
        return model_inputs.inputs_by_us(qwen_processor(), workload, options_for(1))
    return model_inputs.inputs_by_upstream(qwen_processor(), workload, qwen_vl_utils)


def open_for_trainer(is_ours: bool, path: str):
    return transformers.image_utils.load_image(path)


def through_processor(is_ours: bool, path: str, family: str = "Qwen2VL"):
    return image_processor(family)([path], return_tensors="pt")["pixel_values"]


def start(is_ours: bool) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    keep_memory_warm(WARM_BYTES)
    if is_ours:
        qwen_vl_safe.install(hosts=["transformers"])


def digest(work, *arguments) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(work(*arguments))).digest()


def cpu_seconds(work, *arguments) -> float:
    began, calls = time.process_time(), 0
    while not calls or time.process_time() - began < LEAST_SAMPLE_S:
        work(*arguments)
        calls += 1
    return (time.process_time() - began) / calls


def compare(sides: dict[bool, Pool], rounds: int, work, *arguments) -> tuple[float, float]:
    """Their milliseconds, and our gain."""

    def on_each_side(function) -> list:
        return [pool.apply(function, (work, side, *arguments)) for side, pool in sides.items()]

    if len(set(on_each_side(digest))) > 1:
        sys.exit(f"{work.__name__}{arguments} does not give the same bits")
    times = [on_each_side(cpu_seconds) for _ in range(rounds)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    return 1000 * theirs, theirs / ours


def cell(milliseconds: float, gain: float) -> str:
    return f"{gain:.2f} of {milliseconds:.1f}"


def describe(path: str) -> str:
    with Image.open(path) as image:
        return f"{Path(path).stem[-16:]} {image.mode} {image.width}x{image.height}"


def png_rows(sides, rounds: int, paths: Sequence[str]) -> list[tuple[str, ...]]:
    works = (load, to_inputs, open_for_trainer, through_processor)
    figures = [[compare(sides, rounds, work, path) for work in works] for path in paths]
    rows = [
        (describe(path), *(cell(*each) for each in row))
        for path, row in zip(paths, figures, strict=True)
    ]
    heading = ("PNG: gain, of ms", "Loading", "To inputs", "`load_image`", "Processor")
    print(*table(heading, rows), "", sep="\n")
    loading, inputs, opened, processed = np.array(figures)[..., 1].T
    mean = statistics.geometric_mean
    return [
        targets.verdict("PNGs: loading", 2.5, mean(loading)),
        targets.verdict("PNGs: to model inputs", 2.5, mean(inputs)),
        targets.verdict("PNGs: the worst file, either way", 1.2, min(*loading, *inputs)),
        targets.verdict("PNGs under `run`: `load_image`", 1.2, mean(opened)),
        targets.verdict("PNGs under `run`: through a processor", 1.2, mean(processed)),
    ]


def family_rows(sides, rounds: int, photos: dict[str, str]) -> list[tuple[str, ...]]:
    rows, verdicts, gains = [], [], []
    for family in FAMILIES:
        figures = [compare(sides, rounds, through_processor, p, family) for p in photos.values()]
        rows.append((family, *(cell(*each) for each in figures)))
        gain = statistics.geometric_mean(gain for _, gain in figures)
        gains.append(gain)
        verdicts.append(targets.verdict(f"Photos under `run`: {family}", 1.8, gain))
    print(*table(("Family: gain, of ms", *photos), rows), "", sep="\n")
    mean = statistics.geometric_mean(gains)
    return [targets.verdict("Photos under `run`: all these families", 1.8, mean), *verdicts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pngs", type=Path, help="a folder of PNGs (default: a generated one)")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs (default: generated)")
    parser.add_argument("--footage", type=Path, help="generate those from this video")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("pngs", "families"))
    arguments = parser.parse_args()
    os.environ["QWEN_VL_SAFE_REUSE_BYTES"] = "0"
    media = workloads.Media(Path("build/bench-media"), arguments.footage, arguments.photos)
    qwen_processor()  # once, and not on each side

    forking, verdicts = multiprocessing.get_context("fork"), []
    with forking.Pool(1, start, [False]) as theirs, forking.Pool(1, start, [True]) as ours:
        sides = {False: theirs, True: ours}
        if arguments.only != "families":
            paths = pngs_in(arguments.pngs) if arguments.pngs else [media.screenshot()]
            verdicts += png_rows(sides, arguments.rounds, paths)
        if arguments.only != "pngs":
            photos = {name: media.photo(name) for name in workloads.PHOTOS[:2]}
            verdicts += family_rows(sides, arguments.rounds, photos)
    print(*table(targets.HEADING, verdicts), sep="\n")


if __name__ == "__main__":
    main()

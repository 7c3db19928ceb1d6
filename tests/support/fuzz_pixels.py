"""Damages clips, and compares every frame returned with the intact file's.

python -m tests.support.fuzz_pixels CASES [SEED]
"""

import faulthandler
import logging
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qwen_vl_safe as safe
from tests.support import footage
from tests.support.fuzz import TIMEOUT_S, tally

FRAMES = 72
MOST_WRONG_OF_REPAIRED = 0.02
MOST_UNREPORTED_LOSS = 0.1
# A fallback runs in a child process, which costs as much as a hundred cases.
SHARE_WITH_FALLBACKS = 0.01
COLUMNS = ("cases", "refused", "repaired", "repaired, wrong", "silent", "silent, wrong")


class Original(NamedTuple):
    container: str
    data: bytes
    pixels: np.ndarray


def load_video(data, nframes, **options):
    repairs = []
    frames, metadata = safe.fetch_video(
        {"video": data, "nframes": nframes, "min_pixels": 28 * 28},
        return_video_metadata=True,
        options=safe.Options(timeout_s=TIMEOUT_S, dtype="uint8", **options),
        on_repair=repairs.append,
    )
    return frames.numpy(), metadata, repairs


def originals(folder):
    made = []
    for codec in footage.ENCODERS:
        for sound, gop in ((False, 12), (True, 24)):
            source = footage.film(folder / "source.mp4", codec, FRAMES, gop=gop, seed=gop)
            for container in footage.CONTAINERS:
                if container != "ts" or codec in ("h264", "hevc"):  # FFmpeg reads no others there
                    data = footage.wrap(source, container, sound)
                    pixels, metadata, repairs = load_video(data, FRAMES)
                    assert metadata["total_num_frames"] == FRAMES and not repairs
                    made.append(Original(container, data, pixels))
    return made


def choose_damage(chance, size):
    """From 32 bytes to a third of the file, anywhere; a third of the time in whole TS packets."""
    start, length = chance.randrange(1, size), round(32 * (size / 96) ** chance.random())
    if chance.random() < 1 / 3:
        start, length = max(188, start - start % 188), length - length % 188 + 188
    return chance.choice(footage.DAMAGE), start, min(start + length, size)


def judge_video(original, data, chance):
    """Whether it was repaired, whether a frame is wrong, and whether a loss went unreported."""
    options = {"threads": chance.choice([1, 1, 1, 3])}
    if chance.random() >= SHARE_WITH_FALLBACKS:
        options["backends"] = ("pyav",)
    pixels, metadata, repairs = load_video(data, chance.choice([4, 8, 8, 24]), **options)
    assert not [repair for repair in repairs if "it crashed" in repair.detail]
    indices = metadata["frames_indices"]
    wrong = max(indices) >= FRAMES or not np.array_equal(pixels, original.pixels[indices])
    missing = 1 - metadata["total_num_frames"] / FRAMES
    unreported = missing - sum(repair.lost for repair in repairs) >= MOST_UNREPORTED_LOSS
    return bool(repairs), wrong, unreported


def shows_loss(original, damage, start, end):
    """TS and fragmented MP4 state no length, so nothing tells how much is gone from an end."""
    if original.container not in ("ts", "fragmented mp4"):
        return True
    size = len(original.data)
    return damage is not footage.cut and start > size // 20 and end < size - size // 20


def run_case(made, seed):
    chance = random.Random(seed)
    original = chance.choice(made)
    damage, start, end = choose_damage(chance, len(original.data))
    data = damage(original.data, start, end)
    groups = ("all", original.container, damage.__name__)
    try:
        repaired, wrong, unreported = judge_video(original, data, chance)
    except safe.MediaError as error:
        if "it crashed" in str(error) or isinstance(error, safe.MediaTimeoutError):
            raise
        return groups, ["refused"]
    outcomes = ["repaired" if repaired else "silent"]
    if wrong:
        outcomes.append(f"{outcomes[0]}, wrong")
    if unreported:
        shown = shows_loss(original, damage, start, end)
        outcomes.append("unreported loss" if shown else "loss that nothing shows")
        if shown:
            logging.error("case %d loses frames unreported", seed)
    return groups, outcomes


def main(cases, seed=0):
    logging.disable(logging.WARNING)
    os.environ["SVT_LOG"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        made = originals(Path(folder))
    return report(tally(run_case, made, range(seed, seed + cases)))


def report(counts):
    print(" " * 16, *(f"{column:>16}" for column in COLUMNS))
    for group in ("all", *footage.CONTAINERS, *(each.__name__ for each in footage.DAMAGE)):
        print(f"{group:16}", *(f"{counts[group][column]:16}" for column in COLUMNS))
    total = counts["all"]
    wrong = total["repaired, wrong"] / max(total["repaired"], 1)
    print(f"wrong of repaired: {wrong:.2%}")
    for outcome in ("unreported loss", "loss that nothing shows", "failed"):
        print(f"{outcome}: {total[outcome]}")
    return bool(wrong >= MOST_WRONG_OF_REPAIRED or total["unreported loss"] or total["failed"])


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(*map(int, sys.argv[1:])))

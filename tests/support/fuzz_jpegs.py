"""Damages JPEGs, and counts the loads that are wrong although nothing was reported.

python -m tests.support.fuzz_jpegs CASES [SEED]
"""

import faulthandler
import io
import logging
import random
import sys

import numpy as np
from PIL import Image

import qwen_vl_safe as safe
from tests.support import footage
from tests.support.calls import image
from tests.support.fuzz import tally
from tests.support.fuzz_pixels import MOST_WRONG_OF_REPAIRED, choose_damage

MOST_UNREPORTED = 0.02
TILE = 28
KINDS = {
    "standard tables": ("RGB", {"quality": 90}),
    "fitted tables": ("RGB", {"quality": 75, "optimize": True}),
    "restart markers": ("RGB", {"quality": 90, "restart_marker_rows": 1}),
    "progressive": ("RGB", {"quality": 85, "progressive": True}),
    "grey": ("L", {"quality": 90}),
    "CMYK": ("CMYK", {"quality": 90}),
}
SETTINGS = {
    "default": {},
    "no kernels": {"kernels": False},
    "max_damage=0": {"max_damage": 0},
    "both": {"max_damage": 0, "kernels": False},
}
DEFAULT_OUTCOMES = ("refused", "repaired", "repaired, wrong", "with a doubt")


def original(seed, mode, save):
    picture = Image.fromarray(footage.landscape(336, 252, seed)).convert(mode)
    picture.save(file := io.BytesIO(), "JPEG", **save)
    return file.getvalue(), np.asarray(image(file.getvalue())[0])


def keeps_its_word(pixels, intact, repair):
    """Whether the rows that it claims are right, less one that chroma smoothing reaches."""
    if pixels.shape != intact.shape:
        return False
    error = pixels.astype(int) - intact
    if "and detail" in repair.detail:  # coarser, so only the tiles' means must hold
        rows = (pixels != 128).any(axis=(1, 2)).sum() // TILE * TILE
        tiles = error[:rows].reshape(-1, TILE, pixels.shape[1] // TILE, TILE, 3).mean(axis=(1, 3))
        return not (np.abs(tiles) > 10).any()
    return not error[: max(round(len(pixels) * (1 - repair.lost)) - 1, 0)].any()


def judge(data, intact, options):
    try:
        loaded, repairs = image(data, options)
    except safe.MediaError as error:
        if isinstance(error, safe.MediaTimeoutError):
            raise
        return ["refused"]
    pixels = np.asarray(loaded)
    if not repairs:
        return [] if np.array_equal(pixels, intact) else ["unreported"]
    if any(doubt in repairs[0].detail for doubt in ("is unknown", "wrong too")):
        return ["with a doubt"]
    return ["repaired", *["repaired, wrong"] * (not keeps_its_word(pixels, intact, repairs[0]))]


def run_case(made, seed):
    chance = random.Random(seed)
    data, intact = made[kind := chance.choice(list(made))]
    damage, start, end = choose_damage(chance, len(data))
    data = damage(data, start, end)
    outcomes = {name: judge(data, intact, options) for name, options in SETTINGS.items()}
    unreported = [name for name in SETTINGS if "unreported" in outcomes[name]]
    groups = ["all", kind, damage.__name__]
    return groups, [*outcomes["default"], *unreported]


def main(cases, seed=0):
    logging.disable(logging.WARNING)
    made = {kind: original(number, *KINDS[kind]) for number, kind in enumerate(KINDS)}
    return report(tally(run_case, made, range(seed, seed + cases)))


def report(counts):
    print("The outcomes of a default load, and then the share that is wrong and unreported")
    print(" " * 16, *(f"{column:>15}" for column in ("cases", *DEFAULT_OUTCOMES, *SETTINGS)))
    for group in ("all", *KINDS, *(each.__name__ for each in footage.DAMAGE)):
        count = counts[group]
        outcomes = (f"{count[column]:15}" for column in ("cases", *DEFAULT_OUTCOMES))
        shares = (f"{count[name] / max(count['cases'], 1):15.1%}" for name in SETTINGS)
        print(f"{group:16}", *outcomes, *shares)
    total = counts["all"]
    print(f"failed: {total['failed']}")
    return bool(
        total["failed"]
        or total["repaired, wrong"] >= MOST_WRONG_OF_REPAIRED * total["repaired"]
        or max(total[name] for name in SETTINGS) > MOST_UNREPORTED * total["cases"]
    )


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(*map(int, sys.argv[1:])))

"""Damages sound files, and compares what is returned, and the share reported, with the intact file.

python -m tests.support.fuzz_sounds CASES [SEED]
"""

import faulthandler
import logging
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qwen_vl_safe as safe
from tests.support import footage, sounds
from tests.support.fuzz import TIMEOUT_S, tally
from tests.support.fuzz_pixels import choose_damage

BLOCK = 1600  # samples that are judged together: a tenth of a second
MOST_SHARE_OFF = 0.1
MOST_MISJUDGED = 0.02
COLUMNS = ("cases", "refused", "repaired", "silent", "nothing shows", "wrong sound", "wrong share")
# Any bytes are valid sound in these, but for MP3 in WAV.
UNCHECKED = (".wav", ".w64", ".rf64", ".aiff", ".au", ".caf", ".sph", ".voc")
# These have neither timestamps nor a length.
BARE = (".aac", ".ac3", ".eac3", ".mp2")
# These have timestamps, but state no length.
ENDLESS = (".ogg", ".opus", ".mts", ".voc")


class Original(NamedTuple):
    name: str
    data: bytes
    samples: np.ndarray


def originals(folder):
    made = []
    for name in sounds.formats(folder).write_all():
        samples, repairs = sounds.heard(data := (folder / name).read_bytes())
        assert not repairs, name
        made.append(Original(name, data, samples))
    return made


def shares(samples, intact):
    """Of the intact sound's length: what is absent or silent, and what is some other sound."""
    count = min(len(samples), len(intact)) // BLOCK
    if count == 0:
        return 1.0, 0.0
    given, right = (each[: count * BLOCK].reshape(count, BLOCK) for each in (samples, intact))
    # The tones rise, so a spectrum tells the moment. It overlooks a shift of a frame or two.
    given, right = (np.abs(np.fft.rfft(each * np.hanning(BLOCK))) for each in (given, right))
    loudness = np.square(right).mean()
    differs = np.square(given - right).mean(axis=1) > 0.1 * loudness
    is_silent = np.square(given).mean(axis=1) < 0.01 * loudness
    absent = max(0, len(intact) - len(samples)) + BLOCK * (differs & is_silent).sum()
    other = max(0, len(samples) - len(intact)) + BLOCK * (differs & ~is_silent).sum()
    return absent / len(intact), other / len(intact)


def can_show(original, damage, start, end):
    """Whether the format holds what it takes to tell where this damage is, and how much it took."""
    name, size = original.name, len(original.data)
    is_at_start, is_at_end = start < size // 20, end > size - size // 20
    if damage is footage.cut:
        return not name.endswith(BARE + ENDLESS)
    if name.endswith(UNCHECKED):
        return damage is footage.zeroed and name in ("mp3.wav", "alac.caf")
    if name.endswith((*BARE, ".mp3")):
        return damage is footage.zeroed
    if name.endswith(".mts") and damage in (footage.repeated, footage.restarted):
        return False  # as if two broadcasts were joined
    if name.endswith(ENDLESS) and damage is footage.dropped:
        return not (is_at_start or is_at_end)
    return True


def run_case(made, seed):
    chance = random.Random(seed)
    original = chance.choice(made)
    damage, start, end = choose_damage(chance, len(original.data))
    groups = ("all", Path(original.name).suffix, damage.__name__)
    try:
        samples, repairs = sounds.heard(damage(original.data, start, end), timeout_s=TIMEOUT_S)
    except safe.MediaError as error:
        if isinstance(error, safe.MediaTimeoutError):
            raise
        return groups, ["refused"]
    assert samples.dtype == np.float32 and np.isfinite(samples).all()
    outcomes = ["repaired" if repairs else "silent"]
    absent, other = shares(samples, original.samples)
    reported = sum(repair.lost for repair in repairs)
    faults = []
    # A repair covers noise in the place of silence, but not sound that has moved.
    if other - max(0, reported - absent) >= MOST_SHARE_OFF:
        faults.append("wrong sound")
    if not absent - MOST_SHARE_OFF < reported < absent + other + MOST_SHARE_OFF:
        faults.append("wrong share")
    if faults and not can_show(original, damage, start, end):
        return groups, [*outcomes, "nothing shows"]
    if faults:
        facts = f"{absent:.0%} absent, {other:.0%} other sound, {reported:.0%} reported"
        print(f"case {seed}: {original.name}, {damage.__name__} {start}-{end}: {facts}")
        faults.append("misjudged")
    return groups, outcomes + faults


def main(cases, seed=0):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        made = originals(Path(folder))
    return report(tally(run_case, made, range(seed, seed + cases)))


def report(counts):
    print(" " * 10, *(f"{column:>13}" for column in COLUMNS))
    for group in sorted(counts, key=lambda group: (group != "all", group)):
        print(f"{group:10}", *(f"{counts[group][column]:13}" for column in COLUMNS))
    total = counts["all"]
    misjudged = total["misjudged"] / max(total["repaired"] + total["silent"], 1)
    print(f"misjudged of loaded: {misjudged:.2%}\nfailed: {total['failed']}")
    return bool(misjudged >= MOST_MISJUDGED or total["failed"])


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(*map(int, sys.argv[1:])))

"""Cuts and overwrites of generated media, under a memory cap.

python -m tests.support.fuzz CASES [SEED]
"""

import faulthandler
import importlib.util
import logging
import random
import resource
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench.synthetic import keeping_scheduler
from tests.support import awkward, sounds
from tests.support.encoding import encode

MEMORY_CAP = 3 << 30
TIMEOUT_S, HANG_S = 20, 60


@keeping_scheduler()
def corpus(folder):
    truth = awkward.videos(folder).write_all()
    clips = [name for name in truth if truth[name]["kind"] == "valid"]
    encode(folder / "av1.mp4", range(50), codec="libsvtav1", options={"preset": "12", "g": "16"})
    stills = [
        name for name, each in awkward.images(folder).write_all().items() if each["kind"] == "valid"
    ]
    for suffix in ("gif", "bmp", "tiff"):
        Image.open(folder / "plain.png").save(folder / f"plain.{suffix}")
        stills.append(f"plain.{suffix}")
    heard = []
    if importlib.util.find_spec("soxr"):
        heard = [*sounds.recordings(folder).write_all(), *sounds.formats(folder).write_all()]
    return {"video": [*clips, "av1.mp4", "plain.gif"], "image": stills, "audio": heard}


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        size = len(data)
        # Headers and indexes sit at the ends, and damage there goes deepest.
        at = chance.choice(
            [
                chance.randrange(size),
                chance.randrange(min(size, 1500)),
                size - 1 - chance.randrange(min(size, 2500)),
            ]
        )
        length = min(chance.choice([1, 2, 4, 64, 4096]), size - at)
        way = chance.choice(["cut", "zero", "ones", "noise", "noise", "remove"])
        if way == "cut":
            del data[max(at, 1) :]
        elif way == "remove":
            del data[max(at, 1) : at + length]
        else:
            fill = {"zero": bytes(length), "ones": b"\xff" * length}
            data[at : at + length] = fill.get(way) or chance.randbytes(length)
    return bytes(data)


def run_sound_case(folder, names, chance):
    name = chance.choice(names)
    kind = "video" if name in sounds.VIDEOS else "audio"
    part = {kind: mutate((folder / name).read_bytes(), chance)}
    part |= chance.choice([{}, {}, {f"{kind}_start": 3, f"{kind}_end": 6}])
    repairs, options = [], safe.Options(timeout_s=TIMEOUT_S)
    try:
        samples = safe.fetch_audio(part, options=options, on_repair=repairs.append)
    except safe.MediaError as error:
        if "it crashed" in str(error) or isinstance(error, safe.MediaTimeoutError):
            raise
        return f"sound: {type(error).__name__}"
    assert samples.dtype == np.float32 and samples.ndim == 1 and samples.size
    assert np.isfinite(samples).all()
    return "sound: repaired" if repairs else "sound: loaded"


def run_case(folder, names, seed):
    chance = random.Random(seed)
    if names["audio"] and seed % 4 == 3:
        return run_sound_case(folder, names["audio"], chance)
    kind = chance.choice(["video", "video", "image"])
    name = chance.choice(names[kind])
    part = {kind: mutate((folder / name).read_bytes(), chance), "max_pixels": 10_000}
    part |= chance.choice([{}, {}, {"nframes": 30}, {"video_start": 1, "video_end": 4}])
    options = safe.Options(
        timeout_s=TIMEOUT_S,
        threads=chance.choice([1, 1, 3]),
        resize=chance.choice(["exact", "fast"]),
        frame_tolerance_s=chance.choice([0, 0, 0.4]),
    )
    try:
        loaded = safe.load_vision([{"content": [part]}], image_patch_size=14, options=options)
    except safe.VisionError as error:
        if "it crashed" in str(error):
            raise
        return type(error).__name__
    # A fallback can cover for a crash, but the same crash outside a child would end a run.
    assert not [repair for repair in loaded.repairs if "it crashed" in repair.detail]
    for frames, metadata in zip(loaded.videos, loaded.video_metadata, strict=True):
        indices = metadata["frames_indices"]
        assert (
            len(frames) == len(indices)
            and indices == sorted(indices)
            and 0 < metadata["fps"] < float("inf")
        )
    return "repaired" if loaded.repairs else "loaded"


def tally(judge, originals, seeds):
    """Counts the outcomes of a campaign that compares with the originals, in each case's groups."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    counts = defaultdict(Counter)
    for seed in seeds:
        faulthandler.dump_traceback_later(HANG_S, exit=True)
        try:
            groups, outcomes = judge(originals, seed)
        except Exception:  # counted, so that one run shows them all
            logging.exception("case %d", seed)
            groups, outcomes = ["all"], ["failed"]
        for group in groups:
            counts[group].update(["cases", *outcomes])
    faulthandler.cancel_dump_traceback_later()
    return counts


def main(cases, seed=0):
    logging.disable(logging.WARNING)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        names = corpus(folder := Path(temporary))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        for case in range(seed, seed + cases):
            faulthandler.dump_traceback_later(HANG_S, exit=True)
            try:
                outcomes[run_case(folder, names, case)] += 1
            except Exception:  # counted, so that one run shows them all
                logging.exception("case %d", case)
                outcomes["FAILED"] += 1
        faulthandler.cancel_dump_traceback_later()
    print(f"{cases} cases: {dict(outcomes.most_common())}")
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(*map(int, sys.argv[1:])))

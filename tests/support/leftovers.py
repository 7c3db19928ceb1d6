"""Loads every kind and format of medium, whole and damaged, and looks at what each load leaves.

python -m tests.support.leftovers [SEED]

The collector is off meanwhile. Then the process forks, and the child collects.
"""

import faulthandler
import gc
import importlib.util
import logging
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import psutil
import torch

import qwen_vl_safe as safe
from tests.support import fuzz, sounds
from tests.support.libraries import backend_works

CHILD_S = 30
# PyAV 15 links these in a cycle by itself. They only point into FFmpeg's constant tables.
OWN_NOTHING = {av.VideoFormat, av.video.format.VideoFormatComponent}
CONVERSIONS = {
    "hdr.mkv": ("ffv1", "yuv444p10le", {"color_trc": 16, "color_primaries": 9}, {}),
    "alpha.mov": ("qtrle", "argb", {}, {}),
    "alpha.webm": ("libvpx-vp9", "yuva420p", {}, {"auto-alt-ref": "0"}),
    "interlaced.mp4": ("libx264", "yuv420p", {}, {"x264-params": "interlaced=1"}),
    "ten_bits.mp4": ("libx264", "yuv420p10le", {}, {}),
}


def write_conversions(folder):
    for name, (codec, pixel_format, tags, options) in CONVERSIONS.items():
        with av.open(str(folder / name), "w") as out:
            stream = out.add_stream(codec, rate=5, options=options)
            stream.width, stream.height, stream.pix_fmt = 96, 64, pixel_format
            for tag, value in tags.items():
                setattr(stream.codec_context, tag, value)
            for level in range(0, 240, 20):
                pixels = np.full((64, 96, 4), level, np.uint8)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgba")))
            out.mux(stream.encode())


def load_vision(part, **options):
    part = part | {"max_pixels": 10_000, "min_pixels": 3136}
    safe.load_vision([{"content": [part]}], image_patch_size=14, options=safe.Options(**options))


def read_in_order(part, **options):
    with safe.open_video(part["video"], options=safe.Options(**options)) as video:
        for first in range(0, video.num_frames - 4, 4):
            video.read(range(first, first + 4))


def load_sound(part, **options):
    safe.fetch_audio(part, options=safe.Options(**options))


def loads(folder, chance):
    """Each load with a name. Every file is loaded whole, damaged, and past a limit."""
    names = fuzz.corpus(folder)
    write_conversions(folder)
    ways = [("image", name, load_vision, {}) for name in names["image"]]
    for name in names["video"]:
        options = {"threads": chance.choice([1, 3]), "resize": chance.choice(["exact", "fast"])}
        ways.append(("video", name, load_vision, options | {"backends": ("pyav",)}))
    for name in ("plain.mp4", "raw.h264", "hdr.mkv"):
        ways.append(("video", name, read_in_order, {"threads": 3, "backends": ("pyav",)}))
    for name in CONVERSIONS:
        for appearance in ("stored", "displayed"):
            options = {"appearance": appearance, "threads": 3, "backends": ("pyav",)}
            ways.append(("video", name, load_vision, options))
    for backend in filter(backend_works, ("torchcodec", "decord", "torchvision")):
        ways.append(("video", "plain.mp4", load_vision, {"backends": (backend,), "threads": 3}))
    if importlib.util.find_spec("soxr"):
        ways += [("audio", name, load_sound, {}) for name in names["audio"]]
        ways += [("video", name, load_sound, {}) for name in sounds.VIDEOS]
        changing = [(48000, "stereo"), (32000, "5.1(side)")]
        parts = [sounds.encoded("ac3", "ac3", *shape, seconds=2) for shape in changing]
        (folder / "changing.ac3").write_bytes(b"".join(parts))
        ways.append(("audio", "changing.ac3", load_sound, {}))
    for kind, name, load, options in ways:
        data = (folder / name).read_bytes()
        middle = len(data) // 2
        holed = data[:middle] + bytes(middle // 4) + data[middle + middle // 4 :]
        yield name, partial(load, {kind: str(folder / name)}, **options)
        yield f"{name}, fuzzed", partial(load, {kind: fuzz.mutate(data, chance)}, **options)
        yield f"{name}, with a hole", partial(load, {kind: holed}, **options, max_damage=0)
        yield f"{name}, too large", partial(load, {kind: data}, **options, max_output_bytes=9000)
    frames = [str(folder / name) for name in ("baseline.jpg", "plain.png", "plain.webp")]
    yield "frame list", partial(load_vision, {"video": frames}, threads=3)
    yield "broken frame list", partial(load_vision, {"video": [*frames, b"?"]}, max_damage=0)


def threads_beyond(count):
    """A thread that has been joined is still listed for a moment."""
    for _ in range(100):
        if psutil.Process().num_threads() <= count:
            break
        time.sleep(0.01)
    return max(0, psutil.Process().num_threads() - count)


def ffmpegs_garbage():
    """The types of a decoder library's objects that only the collector would free. They stay."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    before = len(gc.garbage)
    gc.collect()
    gc.set_debug(0)
    kinds = {type(each) for each in gc.garbage[before:]} - OWN_NOTHING
    libraries = ("av", "torchcodec", "decord", "soxr")
    return sorted(
        kind.__name__ for kind in kinds if str(kind.__module__).partition(".")[0] in libraries
    )


def child_collects():
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(CHILD_S, exit=True)
        gc.garbage.clear()
        gc.unfreeze()
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def main(seed=0):
    logging.disable(logging.WARNING)
    os.environ["SVT_LOG"] = "1"
    torch.set_num_threads(1)  # its own pool is not ours to end
    faults, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        planned = list(loads(Path(folder), random.Random(seed)))
        gc.collect()
        gc.disable()
        for name, load in planned:
            gc.freeze()  # so that a collection looks at this load's objects alone
            threads = psutil.Process().num_threads()
            try:
                load()
            except safe.MediaError as error:
                errors.append(error)  # as a caller may, with all that its traceback holds
            if left := threads_beyond(threads):
                faults.append(f"{name}: {left} threads are left")
            if garbage := ffmpegs_garbage():
                faults.append(f"{name}: left for the collector: {', '.join(garbage)}")
    failed = len(errors)
    errors.clear()
    if not child_collects():
        faults.append("the forked child hung or crashed")
    print(f"{len(planned)} loads, of which {failed} failed", *faults, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

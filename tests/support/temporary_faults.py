"""One read error or one signal at each point of a load. The next load must be clean.

python -m tests.support.temporary_faults POINTS   # the most points for each source and fault
"""

import errno
import logging
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
import zipfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe.errors import is_temporary
from tests.support.barcode import draw
from tests.support.encoding import encode, remux


def make_sources(folder):
    encode(mp4 := folder / "clip.mp4", range(12))
    for suffix in ("mkv", "ts"):
        remux(mp4, folder / f"clip.{suffix}")
    frames = [folder / name for name in ("0.jpg", "1.png", "2.jpg", "3.webp")]
    for code, frame in enumerate(frames):
        Image.fromarray(draw(code)).save(frame)
    with (
        tarfile.open(tar := folder / "a.tar.gz", "w:gz") as tarred,
        zipfile.ZipFile(zip_path := folder / "a.zip", "w") as zipped,
    ):
        for frame in frames:
            tarred.add(frame, frame.name)
            zipped.write(frame, frame.name)
    return {
        **{suffix: folder / f"clip.{suffix}" for suffix in ("mp4", "mkv", "ts")},
        "frames": frames,
        "members": [f"tar://2.jpg::{tar}", f"zip://2.jpg::{zip_path}"],
    }


class ReadErrors:
    """A point is one read of a file."""

    @contextmanager
    def at(self, point):
        pread, self.count = os.pread, 0

        def failing(*arguments):
            self.count += 1
            if self.count - 1 == point:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return pread(*arguments)

        with mock.patch.object(os, "pread", failing):
            yield

    def points(self, chance):
        return list(range(self.count))

    def is_right(self, error):
        """A load may also go on without the read, as a list does without one frame."""
        return error is None or is_temporary(error)


class Signals:
    """A point is a place where Python runs handlers: on entering a function, or after a C call.

    A real signal cannot be aimed, so the installed handler is called there as Python would call it.
    """

    def __init__(self, number, error_type):
        self._number, self._error_type = number, error_type

    @contextmanager
    def at(self, point):
        self._places, self._count, self._raised = defaultdict(list), 0, None

        def handler(number, frame):
            self._raised = self._error_type()
            raise self._raised

        def watch(frame, event, _):
            # If a profiler raises as a generator resumes, Python 3.10 skips the generator's
            # ``finally`` and ``with`` blocks. It runs them for a real signal.
            if sys.version_info < (3, 11) and event == "call" and frame.f_lasti >= 0:
                return
            if event in ("call", "c_return") and frame.f_code.co_name != "at":
                self._places[frame.f_code, frame.f_lineno].append(self._count)
                self._count += 1
                if self._count - 1 == point:
                    signal.getsignal(self._number)(self._number, frame)

        before = signal.signal(self._number, handler)
        try:
            sys.setprofile(watch)
            yield
        finally:
            sys.setprofile(None)
            signal.signal(self._number, before)

    def points(self, chance):
        """One of the times that each line of the package is reached."""
        return [
            chance.choice(times)
            for (code, _), times in self._places.items()
            # Python itself drops what is raised while it closes an unfinished generator.
            if "qwen_vl_safe" in code.co_filename and code.co_name != "<genexpr>"
        ]

    def is_right(self, error):
        return error is self._raised


FAULTS = {
    "EIO": ReadErrors(),
    "sys.exit on SIGTERM": Signals(signal.SIGTERM, SystemExit),
    "TimeoutError on SIGUSR1": Signals(signal.SIGUSR1, TimeoutError),
}


def campaign(source, fault, cache_dir, most_points, seed=0):
    """The number of points tried, and what went wrong at them."""
    part = {"video": source, "nframes": 2, "min_pixels": 1, "max_pixels": 4000}
    options = safe.Options(threads=1, cache_dir=cache_dir, timeout_s=60)

    def load():
        repairs = []
        return safe.fetch_video(part, options=options, on_repair=repairs.append), repairs

    def load_afresh(point):
        process_cache.clear()
        if cache_dir:
            shutil.rmtree(cache_dir, ignore_errors=True)
        try:
            with fault.at(point):
                load()
        except (Exception, SystemExit) as error:
            return error
        return None

    chance, (expected, _), problems = random.Random(seed), load(), []
    assert load_afresh(None) is None
    points = fault.points(chance)
    points = chance.sample(points, min(len(points), most_points))
    for point in points:
        if not fault.is_right(error := load_afresh(point)):
            problems.append(f"point {point} gave {error!r}")
        if nesting.open_item() is not None:
            return len(points), [*problems, f"point {point} left its item open"]
        if error is not None:
            error.__traceback__ = None  # its frames may hold the entry's lock
        frames, repairs = load()
        if repairs or not torch.equal(frames, expected):
            problems.append(f"after point {point}, the next load gave {repairs or 'other frames'}")
    return len(points), problems


def main(most_points):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, source in make_sources(Path(folder)).items():
            for fault_name, fault in FAULTS.items():
                for cache_dir in (None, Path(folder, "cache")):
                    tried, problems = campaign(source, fault, cache_dir, most_points)
                    title = f"{name}, {fault_name}{', cached' if cache_dir else ''}"
                    print(f"{title}: {tried} points", *problems, sep="\n  ")
                    failed |= bool(problems)
    return failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))

"""Short ways to call the package."""

import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import qwen_vl_safe as safe

ROOT = Path(__file__).resolve().parents[2]


class Video(NamedTuple):
    frames: object
    metadata: dict
    sample_fps: float
    repairs: list

    @property
    def indices(self):
        return self.metadata["frames_indices"]

    @property
    def kinds(self):
        return [repair.kind for repair in self.repairs]


def video(source, options=None, **keys):
    """Small frames unless the keys say otherwise, to keep the suite quick."""
    repairs = []
    (frames, metadata), sample_fps = safe.fetch_video(
        {"video": source, "min_pixels": 100 * 100, **keys},
        return_video_sample_fps=True,
        return_video_metadata=True,
        options=safe.Options(**(options or {})),
        on_repair=repairs.append,
    )
    return Video(frames, metadata, sample_fps, repairs)


def checksum(source, options):
    return zlib.crc32(video(source, options, min_pixels=300 * 400, nframes=4).frames.numpy())


def image(source, options=None, **keys):
    repairs = []
    loaded = safe.fetch_image(
        {"image": source, **keys}, options=safe.Options(**(options or {})), on_repair=repairs.append
    )
    return loaded, repairs


def chat(*parts, text="Describe it."):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def python(*arguments, **keywords):
    keywords = {"capture_output": True, "text": True, "timeout": 500, "cwd": ROOT, **keywords}
    return subprocess.run([sys.executable, *map(str, arguments)], **keywords)


def command(*arguments, **keywords):
    return python("-m", "qwen_vl_safe", *arguments, **keywords)


def count_calls(monkeypatch, *functions):
    """A list that grows by one for each call of the functions, each given as (owner, name)."""
    calls = []

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or original(*given))

    for owner, name in functions:
        count(owner, name)
    return calls


def forbid(monkeypatch, owner, name):
    """Fails the test if that is called. An Exception would only make another backend take over."""
    import pytest  # the campaigns and workers that import this module start faster without it

    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))

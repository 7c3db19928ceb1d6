"""One name that stands for many images: a folder of frames, or a pattern such as ``%03d.png``."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from bisect import bisect_right
from itertools import accumulate, count, takewhile
from typing import IO, Any

from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.names import is_inline, is_remote, permitted_path
from qwen_vl_safe.options import Options

_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic")
_PATTERN = re.compile(r"([^%]*)%(\d{0,2})d([^%]*\.(?:jpe?g|png|bmp|webp))", re.IGNORECASE)
_FIRST_NUMBERS = range(5)  # where FFmpeg looks for the first frame


def frames_in_folder(source: Any, options: Options) -> list[str] | None:
    """Its images, with the numbers in their names in order; None if it is no folder of images."""
    source = unwrap(source)
    if not isinstance(source, str) or is_remote(source) or is_inline(source):
        return None
    if not os.path.isdir(folder := local.path_of(source)):
        return None
    with local.translating(folder):
        names = os.listdir(permitted_path(folder, options))
    frames = [n for n in names if n.lower().endswith(_FRAME_SUFFIXES) and not n.startswith(".")]
    return [os.path.join(folder, name) for name in sorted(frames, key=_in_counting_order)] or None


def _in_counting_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if number % 2 else piece for number, piece in enumerate(pieces)], name


def open_pattern(path: str, options: Options) -> Blob | None:
    """The numbered files end to end, which FFmpeg reads as a video of 25 frames a second."""
    if "%" not in path or (found := _PATTERN.fullmatch(path)) is None or os.path.lexists(path):
        return None

    def name(number: int) -> str:
        return f"{found[1]}{number:0{found[2] or 1}d}{found[3]}"

    def exists(frame: str) -> bool:
        return os.path.isfile(permitted_path(frame, options))

    with local.translating(path):
        first = next((number for number in _FIRST_NUMBERS if exists(name(number))), None)
        if first is None:
            return None
        return _Joined(list(takewhile(exists, map(name, count(first)))), options)


class _Joined(Blob):
    def __init__(self, paths: list[str], options: Options) -> None:
        self._paths, self._options = paths, options
        self._starts = [0, *accumulate(map(os.path.getsize, paths))]
        self.size = self._starts[-1]
        self._copy: IO[bytes] | None = None

    def _read(self, offset: int, count: int) -> bytes:
        pieces, end = [], offset + count
        for number in range(bisect_right(self._starts, offset) - 1, len(self._paths)):
            if (start := self._starts[number]) >= end:
                break
            with local.open_file(self._paths[number], self._options) as frame:
                skipped = max(0, offset - start)
                pieces.append(frame.read(skipped, end - start - skipped))
        return b"".join(pieces)

    def descriptor(self) -> int:
        if self._copy is None:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(self.cursor(), self._copy)
            self._copy.flush()
        return self._copy.fileno()

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()

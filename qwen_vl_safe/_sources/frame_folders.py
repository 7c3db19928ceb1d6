"""One name that stands for many images: a folder of frames, or a pattern such as ``%03d.png``."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal
from itertools import accumulate, count, pairwise, takewhile
from typing import IO, Any, NoReturn

from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.names import is_inline, is_remote, permitted_path
from qwen_vl_safe.errors import InvalidElementError, safe_line
from qwen_vl_safe.options import Options

_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic")
_PATTERN = re.compile(r"([^%]*)%(\d{0,2})d([^%]*\.(?:jpe?g|png|bmp|webp))", re.IGNORECASE)
_FIRST_NUMBERS = range(5)  # where FFmpeg looks for the first frame
_DIGITS = re.compile(r"[0-9]+")
# A number with several points, such as the time 12.30.05, is no decimal.
_DECIMAL = re.compile(r"(?<![0-9]\.)[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+")
_FRACTION = re.compile(r"[0-9]\.([0-9]+)")
_NUMBERED_WORD = re.compile(r"[^0-9]*[A-Za-z][0-9]+[^0-9.]")


def frames_in_folder(source: Any, options: Options) -> list[str] | None:
    """The folder's images in order of time, or None if the source is not a folder of images."""
    source = unwrap(source)
    if not isinstance(source, str) or is_remote(source) or is_inline(source):
        return None
    if not os.path.isdir(folder := local.path_of(source)):
        return None
    with local.translating(folder):
        names = os.listdir(permitted_path(folder, options))
    frames = [n for n in names if n.lower().endswith(_FRAME_SUFFIXES) and not n.startswith(".")]
    return [os.path.join(folder, name) for name in _in_order_of_time(frames)] or None


def _in_order_of_time(names: list[str]) -> list[str]:
    """Sorts names by the numbers in them. Names that are not of one series are refused."""
    stems = {name: os.path.splitext(name)[0].lower() for name in sorted(names)}
    if len(stems) < 2 or not any(map(_DIGITS.search, stems.values())):
        if len(stems) > 1:
            warn_once("a folder's frames have no numbers, so they are taken in alphabetical order")
        return list(stems)
    series = {_DIGITS.split(stem)[0]: name for name, stem in reversed(stems.items())}
    if len(series) > 1:
        _refuse_as_several_series(sorted(series.values()))

    numbers = {name: tuple(map(Decimal, _DIGITS.findall(stem))) for name, stem in stems.items()}
    decimals = {name: tuple(map(Decimal, _DECIMAL.findall(stem))) for name, stem in stems.items()}
    by_numbers, by_decimals = (sorted(stems, key=each.__getitem__) for each in (numbers, decimals))
    order = by_numbers
    if by_decimals != by_numbers and _has_decimals(stems.values()):
        order, numbers = by_decimals, decimals
        warn_once("the numbers in a folder's names were read as decimals, so 0.25 comes before 0.5")
    for earlier, later in pairwise(order):
        if numbers[earlier] == numbers[later]:
            _refuse_as_several_series([earlier, later])
    if _counts_again(order, numbers):
        warn_once(
            f"in a folder of frames, {safe_line(order[0])} and {safe_line(order[-1])} may be of "
            "different series; they are joined into one video, in the order of their numbers",
            topic="joined series",
        )
    return order


def _has_decimals(stems: Iterable[str]) -> bool:
    """Whether 1.25 is a time, and not frame 25 of shot 1.

    A count may reach 1.10, but never 1.05.
    """
    fractions = [each for stem in stems for each in _FRACTION.findall(stem) if len(each) > 1]
    return any(f.startswith("0") for f in fractions) or not any(f.endswith("0") for f in fractions)


def _counts_again(order: list[str], numbers: dict[str, tuple[Decimal, ...]]) -> bool:
    """Whether the numbering restarts, as in cam0_001 and cam1_001.

    Those may be two views, or two parts of one recording.
    """
    counts = [each[1:] for each in numbers.values() if len(each) > 1]
    return bool(_NUMBERED_WORD.match(order[0])) and len(set(counts)) < len(counts)


def _refuse_as_several_series(examples: list[str]) -> NoReturn:
    raise InvalidElementError(
        f"the folder holds more than one series of images ({safe_line(', '.join(examples[:3]))}); "
        "list the frames of one, or give it a folder of its own"
    )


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

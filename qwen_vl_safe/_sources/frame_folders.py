"""One name that stands for many images: a folder of frames, or a pattern such as ``%03d.png``."""

from __future__ import annotations

import glob
import os
import re
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import IO, Any, NoReturn

from qwen_vl_safe._request.kinds import KINDS
from qwen_vl_safe._request.limits import check_list_length
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._sources import archives, local
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.names import is_inline, is_remote, permitted_path
from qwen_vl_safe.errors import InvalidElementError, safe_line
from qwen_vl_safe.options import Options

_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic")
_VIDEO_SUFFIXES = tuple(KINDS["video"].suffixes.split())
_PATTERN = re.compile(r"([^%]*)%(\d{0,2})d([^%]*\.(?:jpe?g|png|bmp|webp))", re.IGNORECASE)
_FIRST_NUMBERS = range(5)  # where FFmpeg looks for the first frame
_DIGITS = re.compile(r"[0-9]+")
# A number with several points, such as the time 12.30.05, is no decimal.
_DECIMAL = re.compile(r"(?<![0-9]\.)[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+")
_FRACTION = re.compile(r"[0-9]\.([0-9]+)")
_SLASHES = re.compile(r"/+")
# Numbers that count as one, though the later ones start again: 2024-01-31, 12_59_59 and 1.10.
_ONE_COUNT = re.compile(
    r"(?<![0-9])(?:19|20)[0-9]{2}(?:[-_]?[0-9]{2}){2}(?:[-_ t]?[0-9]+)*"
    r"|(?<![0-9])[0-9]{1,2}(?:[-_:hm][0-5][0-9]){2}(?![0-9])(?:[-_.s][0-9]+)?"
    r"|[0-9]+(?:[.:hms][0-9]+)*"
)
_CLOCK_UNITS = (60, 1000, 10**6, 10**9)
_JITTER = 0.1  # of a clock's step
_CAMERA = re.compile(r"(?:cam|camera|(?<![a-z])view|sensor|channel)[-_ ]?([0-9]+)")
_MOST_CAMERA_DIGITS = 2
_TWELVE_HOURS = re.compile(
    r"(?<![0-9])(?<![0-9][-.:])([0-9]{1,2})((?:[-.:][0-5][0-9]){1,2})[\s_]?([ap])m(?![a-z])"
)
_YEAR_LAST = re.compile(
    r"(?<![0-9])([0-3]?[0-9])[-_.]([0-3]?[0-9])[-_.]((?:19|20)[0-9]{2})(?![0-9])"
)

_Count = tuple[int, ...]


def frames_in_folder(source: Any, options: Options) -> list[str] | None:
    """The folder's images in order of time, or None if the source is not a folder of images."""
    source = unwrap(source)
    if not isinstance(source, str) or is_inline(source):
        return None
    if is_remote(source):
        return _frames_in_archive(source, options)
    if not os.path.isdir(folder := local.path_of(source)):
        return None
    with local.translating(folder):
        names = os.listdir(permitted_path(folder, options))
    return [os.path.join(folder, name) for name in _frames_among(names)] or None


def _frames_in_archive(url: str, options: Options) -> list[str] | None:
    folder = archives.member_in(url)
    # An archive of videos is not listed a second time, for folders that it does not have.
    if folder is None or folder.name.lower().endswith(_VIDEO_SUFFIXES):
        return None
    names = _frames_among(archives.names_in(folder, options, Deadline(options.timeout_s)))
    return [f"{folder.format}://{folder.name}/{name}::{folder.archive}" for name in names] or None


def _frames_among(names: Iterable[str]) -> list[str]:
    frames = [n for n in names if n.lower().endswith(_FRAME_SUFFIXES) and not n.startswith(".")]
    return _in_order_of_time(frames)


def _in_order_of_time(names: list[str]) -> list[str]:
    """Sorts names by the numbers in them. Names that are not of one series are refused."""
    stems = {name: _stem_of(name) for name in sorted(names)}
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
    for earlier, later in pairwise(order):
        if numbers[earlier] == numbers[later]:
            _refuse_as_several_series([earlier, later])
    _refuse_if_counting_again(order, stems)
    _refuse_if_dates_are_unclear(order)
    return order


def _stem_of(name: str) -> str:
    """In lower case, and with a clock such as 1.30.00 PM in 24 hours."""

    def in_24_hours(clock: re.Match[str]) -> str:
        hour, rest, half = clock.groups()
        return f"{int(hour) % 12 + 12 * (half == 'p')}{rest}"

    return _TWELVE_HOURS.sub(in_24_hours, os.path.splitext(name)[0].lower())


def _refuse_if_dates_are_unclear(order: list[str]) -> None:
    """01-02-2024 may come before or after 02-01-2024. One field that changes alone is clear."""
    dates = [_YEAR_LAST.search(name) for name in order]
    fields = zip(*(date.groups() for date in dates if date), strict=True)
    if all(dates) and sum(len(set(field)) > 1 for field in fields) > 1:
        raise InvalidElementError(
            f"the dates in the folder's names ({safe_line(order[0])}) do not tell their order; "
            "list the frames, or put the year first"
        )


def _has_decimals(stems: Iterable[str]) -> bool:
    """Whether 1.25 is a time, and not frame 25 of shot 1.

    A count may reach 1.10, but never 1.05.
    """
    fractions = [each for stem in stems for each in _FRACTION.findall(stem) if len(each) > 1]
    return any(f.startswith("0") for f in fractions) or not any(f.endswith("0") for f in fractions)


def _refuse_if_counting_again(order: list[str], stems: dict[str, str]) -> None:
    """Refuses cam0_001 beside cam1_001, and 001_cam0 beside 001_cam1.

    Those may be two views or two parts of one recording, and nothing tells which.
    """
    counts = [_counts_in(stems[name]) for name in order]
    varying = [column for column in zip(*counts, strict=False) if len(set(column)) > 1]
    if not varying or len(counts[0]) < 2:
        return
    # If the first number that changes tells every frame apart, the others only describe it.
    has_groups = len(set(varying[0])) < len(order)
    # A long number after such a word, as in day1_dashcam_0001, counts frames.
    cameras = [number for stem in stems.values() for number in _CAMERA.findall(stem)]
    may_be_cameras = all(len(number) <= _MOST_CAMERA_DIGITS for number in cameras)
    for position, (earlier, later) in enumerate(pairwise(order)):
        goes_back = any(each[position + 1] < each[position] for each in varying[1:])
        changes_camera = _CAMERA.findall(stems[earlier]) != _CAMERA.findall(stems[later])
        if has_groups and (changes_camera or (goes_back and not _carries(varying, position))):
            _refuse_as_several_series([earlier, later])
        if changes_camera and may_be_cameras and len(varying) == 1:
            _refuse_as_several_series([earlier, later])


def _counts_in(stem: str) -> list[_Count]:
    return [tuple(map(int, _DIGITS.findall(each))) for each in _ONE_COUNT.findall(stem)]


def _carries(varying: list[tuple[_Count, ...]], position: int) -> bool:
    """Whether a clock runs on at its usual step, as from 00_59 to 01_00, or 0_500 to 1_000."""
    if len(varying) != 2:
        return False
    coarse, fine = ([count[-1] for count in column] for column in varying)
    steps = {later - earlier for earlier, later in pairwise(fine)}
    back = fine[position + 1] - fine[position]
    is_next = coarse[position + 1] == coarse[position] + 1
    carried = [back + unit for unit in _CLOCK_UNITS if unit > max(fine)]
    return is_next and any(abs(each - step) <= _JITTER * step for each in carried for step in steps)


def _refuse_as_several_series(examples: list[str]) -> NoReturn:
    raise InvalidElementError(
        f"the folder holds more than one series of images ({safe_line(', '.join(examples[:3]))}); "
        "list the frames of one, or give it a folder of its own"
    )


def open_pattern(path: str, options: Options) -> NumberedFiles | None:
    """The numbered files end to end, which FFmpeg reads as a video of 25 frames a second."""
    if "%" not in path or (found := _PATTERN.fullmatch(path)) is None or os.path.lexists(path):
        return None
    # glob drops repeated slashes, and its results must be as long as the pattern's parts.
    before, width, after = (_SLASHES.sub("/", part) for part in found.groups())

    def name(number: int) -> str:
        return f"{before}{number:0{width or 1}d}{after}"

    def exists(number: int) -> bool:
        return os.path.isfile(permitted_path(name(number), options))

    with local.translating(path):
        first = next(filter(exists, _FIRST_NUMBERS), None)
        if first is None:
            return None
        alike = glob.iglob(f"{glob.escape(before)}[0-9]*{glob.escape(after)}")
        middles = (each[len(before) : -len(after)] for each in alike)
        numbers = sorted(filter(exists, {int(each) for each in middles if each.isdecimal()}))
        check_list_length(numbers[-1] - first + 1 - len(numbers), options)  # of the gaps alone
        return NumberedFiles({number - first: name(number) for number in numbers}, options)


class NumberedFiles(Blob):
    """The file before a gap fills it, so that each later frame keeps its index and its time."""

    def __init__(self, paths: dict[int, str], options: Options) -> None:
        self.missing = [index for index in range(max(paths)) if index not in paths]
        self._paths, self._options = [paths[0]], options
        for index in range(1, max(paths) + 1):
            self._paths.append(paths.get(index, self._paths[-1]))
        self._starts = [0, *accumulate(map(os.path.getsize, self._paths))]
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

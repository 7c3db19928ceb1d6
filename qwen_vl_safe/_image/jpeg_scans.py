"""Locates damage in a JPEG's scans by their length, with Pillow, and finds bad codes with FFmpeg.

A scan has no checksum, and wrong bits decode as well as right ones. But a picture has a known
number of blocks, so after a loss or a repeat the bytes nearly always run out early or are left
over. The same holds for each interval between two restart markers.

libjpeg warns of both, but gives only its first warning, which may be about harmless padding, and
never says where. Pillow's decoder does tell how many bytes it has taken. Inside an interval it
takes several at a time, and so leaves a single byte waiting. After the interval's last block it
looks for a marker, and takes each byte at once. So one byte, given alone, tells whether the blocks
are finished. Each interval is asked twice:

    |coded data ............................|spare bytes|padding of ours|marker|
                                            ^                           ^
                              finished already: left over     not finished yet: short

A decoder that damage has put out of step can fall back into step, above all in a progressive
file's later scans, and then the length is right. On the way it usually meets a code that leads past
the end of a block. libjpeg accepts such codes, and FFmpeg can be told not to.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from PIL import Image

from qwen_vl_safe._formats.jpeg import END, METADATA, QUANTISATION_TABLES, JpegScan, header
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.errors import is_machine_fault

_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
_FIRST_RESTART = 0xD0
_MOST_SPARE_BYTES = 8  # some encoders write a few after the last block
# The decoder reads up to eight bytes ahead. Ones are no valid code, so they finish few blocks.
_ONES = b"\xff\0"
_PADDING = _ONES * 8
_STEPS_OF_ONE = b"".join(b"\xff\xdb\0\x43%c" % table + b"\1" * 64 for table in range(4))


class ScanFault(NamedTuple):
    kind: Literal["short", "left over", "out of order"]
    start: int  # of the interval that shows it
    end: int
    ends_picture: bool = False  # it is short, and no later bytes of the file can add to the picture


def scan_faults(data: bytes, scans: Sequence[JpegScan], deadline: Deadline) -> Iterator[ScanFault]:
    """The faults in the file's order. The search ends at any fault other than "left over"."""
    if not scans or not all(scan.intervals for scan in scans):
        return
    with closing(_Decoder(data)) as decoder:
        for scan in scans:
            for number, (start, end) in enumerate(_intervals(data, scan)):
                deadline.check("verifying a JPEG")
                last_needed = _before_spare_bytes(data, start, end)
                if number >= scan.intervals:  # some cameras write one marker too many
                    if last_needed > start:
                        yield ScanFault("left over", start, end)
                    continue
                if last_needed > start and decoder.is_finished_at(last_needed):
                    yield ScanFault("left over", start, end)
                is_whole = decoder.is_finished_after_padding(end)
                if decoder.has_failed:  # on a header, so loading the file will give Pillow's error
                    return
                if number < scan.intervals - 1 and end == scan.end:
                    is_whole = False
                if not is_whole:
                    is_last = scan is scans[-1] and (end == scan.end or scan.intervals == 1)
                    yield ScanFault("short", start, end, is_last)
                    return
                if number < scan.intervals - 1 and data[end + 1] != _FIRST_RESTART + number % 8:
                    yield ScanFault("out of order", start, end)
                    return


def has_bad_codes(data: bytes, scans: Sequence[JpegScan]) -> bool:
    """Whether FFmpeg finds a code that leads past the end of a block.

    Files with restart markers are not tried, since FFmpeg allows no spare bytes before a marker.
    """
    if not scans or any(scan.intervals != 1 for scan in scans):
        return False
    # FFmpeg is strict about metadata and quantisation steps too, and neither matters here.
    left_out = {*METADATA, QUANTISATION_TABLES}
    kept = (data[at:end] for marker, at, _, end in header(data) if marker not in left_out)
    bare = b"".join((data[:2], _STEPS_OF_ONE, *kept, data[scans[0].start : scans[-1].end], END))
    # A kind of JPEG that FFmpeg does not know fails the lenient way too.
    return not _ffmpeg_decodes(bare, strictly=True) and _ffmpeg_decodes(bare, strictly=False)


def _ffmpeg_decodes(data: bytes, strictly: bool) -> bool:
    import av

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"lowres": "3", "err_detect": "explode" if strictly else "0"}
    decoder.thread_count = 1
    try:
        decoder.decode(av.Packet(data))
    except av.FFmpegError as error:
        if is_machine_fault(error):
            raise
        return False
    return True


def _intervals(data: bytes, scan: JpegScan) -> Iterator[tuple[int, int]]:
    start = scan.start
    for marker in _RESTART_MARKER.finditer(data, scan.start, scan.end):
        yield start, marker.start()
        start = marker.end()
    yield start, scan.end


def _before_spare_bytes(data: bytes, start: int, end: int) -> int:
    """A position that an intact interval's blocks must reach.

    A run of one value at the interval's end is padding.
    """
    coded = data[start:end].rstrip(b"\xff")  # any number of these may precede a marker
    unpadded = coded.rstrip(_ONES if coded.endswith(_ONES) else coded[-1:])
    return start + len(unpadded[:-_MOST_SPARE_BYTES].rstrip(_ONES))


class _Decoder:
    """Pillow's decoder, fed piece by piece. It works at an eighth of the size, to save time."""

    def __init__(self, data: bytes) -> None:
        opened = Image.open(io.BytesIO(data))
        opened.draft(None, (1, 1))
        self._data, self._position, self._waiting = data, 0, b""
        self._has_ended = self.has_failed = False
        self._image = Image.new(opened.mode, opened.size, None)
        name, extents, _, arguments = opened.tile[0]
        self._decoder = Image._getdecoder(opened.mode, name, arguments, opened.decoderconfig)
        self._decoder.setimage(self._image.im, extents)

    def is_finished_at(self, position: int) -> bool:
        """The byte before ``position`` must not be FF or 00, which the decoder reads in pairs."""
        was_idle = self._feed(self._data[self._position : position - 1])
        self._position = position
        return self._feed(self._data[position - 1 : position]) and was_idle

    def is_finished_after_padding(self, end: int) -> bool:
        was_idle = self._feed(self._data[self._position : end].rstrip(b"\xff") + _PADDING)
        self._position = end
        return self._feed(_ONES) and was_idle

    def close(self) -> None:
        self._decoder.cleanup()

    def _feed(self, piece: bytes) -> bool:
        """Whether the decoder took everything, or has no use for more."""
        if not self._has_ended:
            self._waiting += piece
            taken, error = self._decoder.decode(self._waiting)
            self._has_ended, self.has_failed = taken < 0, taken < 0 and error < 0
            self._waiting = self._waiting[taken:]
        return self._has_ended or not self._waiting

"""A file opened in FFmpeg: its demuxer, its main video stream and that stream's decoder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, cast

import av
import av.stream

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._runtime.signals import InterruptGuard, uninterrupted
from qwen_vl_safe._sources.blob import Blob, DeferringCursor, MemoryBlob
from qwen_vl_safe._video.protocol import CannotReadError, ReadSettings
from qwen_vl_safe._video.pyav.convert import heeded_properties, may_hide_its_transfer
from qwen_vl_safe._video.pyav.versions import TAKES_OPTIONS_FOR_ANY_FORMAT, open_container
from qwen_vl_safe.errors import EmptyVideoError

_PROBE_PIXELS = 1 << 27  # bounds the frame that FFmpeg decodes before any header can be checked
_READ_BYTES = 1 << 16  # each read is a call back into Python
_MOST_PACKETS_TO_A_FRAME = 64
_NO_PARSE = av.container.Flags.no_parse.value
# The start of a video parameter set. The byte in brackets holds the number of temporal layers.
_HEVC_PARAMETER_SET = re.compile(rb"\x40\x01.(.)\xff\xff", re.DOTALL)


def translating() -> InterruptGuard:
    """Every call into FFmpeg is made inside this block.

    PyAV's errors cannot cross a process boundary, so none leaves this backend.
    """
    return _Translating()


class _Translating(InterruptGuard):
    @uninterrupted
    def __exit__(self, *raised: object) -> None:
        InterruptGuard.__exit__(self)
        if isinstance(error := raised[1], av.FFmpegError):
            raise CannotReadError(error.strerror or type(error).__name__) from error


class _Input(DeferringCursor):
    def _fetch(self, offset: int, count: int) -> bytes:
        """Reads for FFmpeg.

        It may return less than is asked, so that FFmpeg's buffer causes no download.
        """
        return self.blob.read_some(offset, count)


class OpenStream:
    """One position in a file's video stream, with a decoder. Not for sharing between threads."""

    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self.blob, self.settings = blob, settings
        self._open()

    def detach(self) -> None:
        """Let go of the file, so that this can be kept without a descriptor."""
        self.blob = self._input.blob = MemoryBlob(b"")

    def attach(self, blob: Blob, settings: ReadSettings) -> None:
        """Go on reading from a blob with the same bytes."""
        self.blob = self._input.blob = blob
        self.settings, self._input.deadline = settings, settings.deadline

    def _open(self) -> None:
        most_pixels = int(min(self.settings.options.max_source_pixels, 2**31 - 1))
        probe_options = {}
        if TAKES_OPTIONS_FOR_ANY_FORMAT or sniffing.is_indexed_container(self.blob.read(0, 16)):
            probe_options["max_pixels"] = str(max(most_pixels, _PROBE_PIXELS))
        self._input = _Input(self.blob, self.settings.deadline, "reading the video")
        try:
            self.container = open_container(
                self._input, options=probe_options, buffer_size=_READ_BYTES
            )
        except av.FFmpegError:
            self._input.raise_failure()
            raise
        try:
            self._input.raise_failure()
            self.video = self._choose_stream()
            self.decoder = self.video.codec_context
            if self.decoder is None:
                raise CannotReadError("it has no decoder for this codec")
            time_base = self.video.time_base
            if not (self.decoder.width and self.decoder.height and time_base):
                raise CannotReadError("it finds no frame size in the video stream")
            self.size = Size(self.decoder.height, self.decoder.width)
            check_source_size(self.size, self.settings.options)
        except BaseException:
            self.container.close()
            raise
        self.time_base = (time_base.numerator, time_base.denominator)
        self.format: str = self.container.format.name.partition(",")[0]
        self.codec: str = self.decoder.codec.canonical_name
        self.display = heeded_properties(self.video, self.settings.options)
        if self.display.alpha_decoder:
            self.decoder = cast(
                "av.VideoCodecContext", av.CodecContext.create(self.display.alpha_decoder, "r")
            )
        self.decoder.thread_count = 1
        # FFmpeg counts the padding of its buffers too.
        self.decoder.options = {"max_pixels": str(min(2 * most_pixels + 65536, 2**31 - 1))}
        self.at_start = True
        self.is_reusable = True  # until its decoder has threads, or has met damage

    def _choose_stream(self) -> av.VideoStream:
        streams = self.container.streams
        art = av.stream.Disposition.attached_pic
        videos: list[av.VideoStream] = [
            stream for stream in streams.video if not stream.disposition & art
        ]
        if not videos:
            found = "audio only" if streams.audio else "no audio either"
            if streams.video:
                found += ", with cover art"
            raise EmptyVideoError(f"the file has no video stream ({found})")
        best = streams.best("video")
        return next((stream for stream in videos if stream is best), videos[0])

    def settle_display(self) -> None:
        """Decodes the first frame, if only that can tell whether the video is HDR."""
        if not may_hide_its_transfer(self.decoder):
            return
        self.rewind()
        self.is_reusable = False
        with suppress(av.FFmpegError):  # a read finds the damage again, and reports it
            for packet in islice(self.packets(), _MOST_PACKETS_TO_A_FRAME):
                if self.decoder.decode(packet):
                    break
            else:
                self.decoder.decode(None)
        self.display = heeded_properties(self.video, self.settings.options)

    def rewind(self) -> None:
        """Back to the first packet. Reopening is the one way that works for every format."""
        if not self.at_start:
            threads = self.decoder.thread_count
            self.close()
            self._open()
            self.use_threads(threads)

    def seek(self, timestamp: int, any_frame: bool = False) -> None:
        """Seeks to the last keyframe, or packet, at or before that time. It may land elsewhere."""
        self.at_start = False
        try:
            self.container.seek(timestamp, stream=self.video, any_frame=any_frame)
        finally:
            self._input.raise_failure()

    def stop_parsing(self) -> None:
        """AV1's parser only flags keyframes, and is set up anew after each seek."""
        if self.codec == "av1":
            flags: Any = self.container.flags  # an int or an enum, by release
            self.container.flags = flags | _NO_PARSE

    def use_threads(self, count: int) -> None:
        if count > 1:
            if self.decoder.is_open:  # it takes its threads when it opens
                self.close()
                self._open()
            self.is_reusable = False
            self.decoder.thread_count = count
            self.decoder.thread_type = "FRAME"

    def packets(self, every_stream: bool = False) -> Iterator[av.Packet[Any]]:
        """Packets from the current position, with the deadline checked between them."""
        self.at_start = False
        demuxed = self.container.demux() if every_stream else self.container.demux(self.video)
        try:
            for packet in demuxed:
                self._check()
                if packet.size:
                    yield packet
        except GeneratorExit:  # if a video is still open when Python ends, ``av`` is gone by now
            raise
        except IndexError:  # PyAV's closing step, if a stream appeared in the middle of the file
            self._check()
        except av.FFmpegError:
            self._check()
            raise
        self._input.raise_failure()

    def _check(self) -> None:
        self._input.raise_failure()
        self.settings.deadline.check("reading the video")

    def can_skip_frames(self) -> bool:
        """Whether what the decoder calls "non-reference" is really needed by no other frame."""
        if self.codec == "hevc":  # with temporal layers, a higher one may still refer to it
            found = _HEVC_PARAMETER_SET.search(self.decoder.extradata or b"")
            return found is not None and found[1][0] & 0x0E == 0
        return self.codec in ("h264", "av1", "mpeg2video", "mpeg4")

    def close(self) -> None:
        self.container.close()

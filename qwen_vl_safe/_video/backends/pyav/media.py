"""One open container with its video stream and decoder. Not for sharing between threads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import av.stream

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends.protocol import CannotReadError, ReadSettings
from qwen_vl_safe.errors import EmptyVideoError

# PyAV 19 is lenient with tags by itself and has no such argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_PROBE_PIXELS = 1 << 27  # bounds the frame that FFmpeg decodes before any header can be checked
_HEVC_PARAMETER_SET = re.compile(rb"\x40\x01.(.)\xff\xff", re.DOTALL)


@contextmanager
def translating() -> Iterator[None]:
    """PyAV's errors cannot cross a process boundary, so none leaves this backend."""
    try:
        yield
    except av.FFmpegError as error:
        raise CannotReadError(error.strerror or type(error).__name__) from error


class Media:
    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self.blob, self.settings = blob, settings
        self._open()

    def _open(self) -> None:
        most_pixels = int(min(self.settings.options.max_source_pixels, 2**31 - 1))
        self.container = av.open(
            self.blob.cursor(),
            "r",
            # With no protocol allowed, nothing in the file can make FFmpeg open something else.
            container_options={"protocol_whitelist": "none"},
            options={"max_pixels": str(max(most_pixels, _PROBE_PIXELS))},
            timeout=self.settings.deadline.remaining(),
            **_LENIENT_TAGS,
        )
        try:
            self.stream = self._choose_stream()
            self.decoder = self.stream.codec_context
            if self.decoder is None:
                raise CannotReadError("it has no decoder for this codec")
            if not (self.decoder.width and self.decoder.height and self.stream.time_base):
                raise CannotReadError("it finds no frame size in the video stream")
            self.size = Size(self.decoder.height, self.decoder.width)
            check_source_size(self.size, self.settings.options)
        except BaseException:
            self.container.close()
            raise
        self.format: str = self.container.format.name.partition(",")[0]
        self.codec: str = self.decoder.codec.canonical_name
        self.decoder.thread_count = 1
        # FFmpeg counts the padding of its buffers too.
        self.decoder.options = {"max_pixels": str(min(2 * most_pixels + 65536, 2**31 - 1))}
        self.at_start = True

    def _choose_stream(self) -> av.VideoStream:
        streams = self.container.streams
        art = av.stream.Disposition.attached_pic
        videos: list[av.VideoStream] = [
            stream for stream in streams.video if not stream.disposition & art
        ]
        if not videos:
            found = "audio only" if streams.audio else "no audio either"
            raise EmptyVideoError(
                f"the file has no video stream ({found}{', with cover art' * bool(streams.video)})"
            )
        best = streams.best("video")
        return next((stream for stream in videos if stream is best), videos[0])

    def rewind(self) -> None:
        """Back to the first packet. Reopening is the one way that works for every format."""
        if not self.at_start:
            threads = self.decoder.thread_count
            self.close()
            self._open()
            self.use_threads(threads)

    def use_threads(self, count: int) -> None:
        if count > 1:
            self.decoder.thread_count = count
            self.decoder.thread_type = "FRAME"

    def packets(self, every_stream: bool = False) -> Iterator[av.Packet[Any]]:
        """Packets from the current position, with the deadline checked between them."""
        self.at_start = False
        demuxed = self.container.demux() if every_stream else self.container.demux(self.stream)
        try:
            for packet in demuxed:
                self.settings.deadline.check("reading the video")
                if packet.size:
                    yield packet
        except IndexError:  # PyAV's closing step, if a stream appeared in the middle of the file
            return
        except av.FFmpegError:
            self.settings.deadline.check("reading the video")
            raise

    def can_skip_frames(self) -> bool:
        """Whether what the decoder calls "non-reference" is really needed by no other frame."""
        if self.codec == "hevc":  # with temporal layers, a higher one may still refer to it
            found = _HEVC_PARAMETER_SET.search(self.decoder.extradata or b"")
            return found is not None and found[1][0] & 0x0E == 0
        return self.codec in ("h264", "av1", "mpeg2video", "mpeg4")

    def close(self) -> None:
        self.container.close()

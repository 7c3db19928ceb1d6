"""Spares a file that is read again its indexing, and usually its opening too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.ranged import object_changed
from qwen_vl_safe._video.protocol import ReadSettings
from qwen_vl_safe._video.pyav import joins, remote, repeats, versions
from qwen_vl_safe._video.pyav.convert import DisplayProperties
from qwen_vl_safe._video.pyav.layout import DecodeRun, Layout, PacketTable, lay_out
from qwen_vl_safe._video.pyav.scan import list_packets
from qwen_vl_safe._video.pyav.stream import OpenStream, translating
from qwen_vl_safe.errors import DecodeError

_MOST_REPEATS = 16
_INDEX_BYTES_PER_PACKET = 80
_STREAM_BYTES, _STREAM_BYTES_PER_PACKET = 2 << 20, 60  # FFmpeg has an index of its own
_MOST_FRAMES_HELD, _BYTES_PER_HELD_PIXEL = 12, 2


@dataclass(frozen=True)
class Index:
    """What opening a file shows. What decoding shows is never kept, so no call affects another."""

    layout: Layout
    format: str
    codec: str
    stored_size: Size
    display: DisplayProperties  # those that are heeded
    stream_index: int
    is_first_video_stream: bool
    stream_bytes: int  # about what an idle ``OpenStream`` of it holds


_INDEXES: BoundedCache[Index] = BoundedCache(most_entries=256, most_bytes=96 << 20)
# Most files are read once, so only the latest of those is left open.
_READ_ONCE: BoundedCache[OpenStream] = BoundedCache(
    most_entries=1, most_bytes=64 << 20, release=OpenStream.close
)
_READ_AGAIN: BoundedCache[OpenStream] = BoundedCache(
    most_entries=32, most_bytes=128 << 20, release=OpenStream.close
)


class Streams:
    """One reader's supply of open streams, and the file's index."""

    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self._blob, self._settings = blob, settings
        self._idle: list[OpenStream] = []
        self._chroma_location: str | None = None
        blob.fetch_ahead()
        self._identity = identity = blob.identity()
        # A decoder is opened with the limit on pixels in it, and chosen for the appearance.
        options = settings.options
        self._key = identity and (identity, options.max_source_pixels, options.appearance)
        known = _INDEXES.get(self._key) if self._key else None
        self._is_index_borrowed = known is not None
        self._idle_streams = _READ_AGAIN if known else _READ_ONCE
        with nullcontext() if known else translating():
            self.index = known or self._make_index()
        if known and (kept := _READ_AGAIN.take(self._key) or _READ_ONCE.take(self._key)):
            kept.attach(blob, settings)
            self._idle.append(kept)

    @contextmanager
    def borrow(self) -> Iterator[OpenStream]:
        stream = self.take()
        try:
            yield stream
        except BaseException:
            stream.close()
            raise
        self.give_back(stream)

    def take(self) -> OpenStream:
        try:
            return self._idle.pop()
        except IndexError:
            remote.fetch_for_opening(self._blob)
            return OpenStream(self._blob, self._settings)

    def give_back(self, stream: OpenStream) -> None:
        if stream.is_reusable:
            self._idle.append(stream)
        else:
            stream.close()

    def fetch_for(self, runs: Sequence[DecodeRun]) -> None:
        """Fetches the bytes of these runs ahead of decoding, if the file is remote."""
        if not self._blob.is_remote:
            return
        table = self.index.layout.table
        remote.fetch_for_runs(self._blob, self.index.stream_index, table, runs)
        # An index from an earlier call was made of bytes that this blob has never seen.
        if self._is_index_borrowed and self._blob.identity() != self._identity:
            self._is_index_borrowed = False
            with closing(OpenStream(self._blob, self._settings)) as stream:
                if not np.array_equal(list_packets(stream).size, table.size):
                    raise object_changed()

    def chroma_location(self) -> str:
        if self._chroma_location is None:
            with self.borrow() as stream:
                self._chroma_location = versions.chroma_location(stream.video)
        return self._chroma_location

    def close(self) -> None:
        if self._idle and self._may_keep():
            stream = self._idle.pop()
            stream.detach()
            self._idle_streams.put(self._key, stream, self.index.stream_bytes)
        while self._idle:
            self._idle.pop().close()

    def _may_keep(self) -> bool:
        """A remote blob loses its identity if its version comes into doubt."""
        return self._key is not None and self._blob.identity() == self._identity

    def _make_index(self) -> Index:
        layout = self._lay_out()
        with self.borrow() as stream:
            stream.settle_display()
            index = Index(
                layout,
                stream.format,
                stream.codec,
                stream.size,
                stream.display,
                stream.video.index,
                is_first_video_stream=stream.video is stream.container.streams.video[0],
                stream_bytes=_stream_bytes(layout, stream.size),
            )
        if self._may_keep():
            _INDEXES.put(self._key, index, len(layout.table) * _INDEX_BYTES_PER_PACKET)
        return index

    def _lay_out(self) -> Layout:
        if (joined := joins.joined_recordings(self._blob, self._settings.deadline)) is not None:
            self._blob, self._key = joined, None  # nothing is kept, as for a repeat
            with self.borrow() as stream:
                return lay_out(joined.with_the_rest_missing(list_packets(stream)))
        whole_size = self._blob.size
        layout = lay_out(self._list_without_repeats())
        if repeated := whole_size - self._blob.size:
            layout = replace(layout, timeline=replace(layout.timeline, repeated_bytes=repeated))
        return layout

    def _list_without_repeats(self) -> PacketTable:
        for _ in range(_MOST_REPEATS):
            with self.borrow() as stream:
                table = list_packets(stream)
                if (repeat := repeats.find_repeat(stream, table)) is None:
                    return joins.with_later_files_missing(stream, table)
                stream.is_reusable = False
            # Nothing is kept of such a file, since its index does not fit its own bytes.
            self._blob, self._key = repeats.BlobWithoutRepeat(self._blob, repeat), None
        raise DecodeError("stretches of the file are repeated over and over")


def _stream_bytes(layout: Layout, size: Size) -> int:
    frames_held = min(int(np.max(layout.timeline.depth)) + 1, _MOST_FRAMES_HELD)
    in_frames = frames_held * size.height * size.width * _BYTES_PER_HELD_PIXEL
    return _STREAM_BYTES + len(layout.table) * _STREAM_BYTES_PER_PACKET + in_frames

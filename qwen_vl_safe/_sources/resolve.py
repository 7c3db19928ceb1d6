"""Opens a source, whatever its form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import local, prefetch
from qwen_vl_safe._sources.blob import Blob, MemoryBlob
from qwen_vl_safe._sources.download import copy_stream
from qwen_vl_safe._sources.frame_folders import open_pattern
from qwen_vl_safe._sources.names import inline_bytes, is_inline, is_remote
from qwen_vl_safe._sources.prefetch import Wanted
from qwen_vl_safe.errors import InvalidElementError, MediaError
from qwen_vl_safe.options import Options

# What reading by ranges costs, in the bytes that a download would move in the same time: three more
# round trips, and for each frame a request and the packets back to its keyframe.
_RANGES_COST_BYTES, _RANGES_COST_BYTES_A_FRAME = 16 << 20, 1 << 20
_MOST_WHOLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Opened:
    """A source that a caller further up had to open first, and how that went."""

    name: str
    outcome: Blob | MediaError


def whole_up_to(part: object) -> int:
    """The size up to which a remote video is cheapest as one download, for the part's sample.

    This must be guessed before anything is known of the file, since asking costs a round trip. A
    sample at a steady rate needs nearly every packet, and one of a time range needs few.
    """
    if not isinstance(part, Mapping) or any(
        part.get(key) is not None for key in ("video_start", "video_end")
    ):
        return 0
    count = part.get("nframes") or part.get("max_frames")
    if not isinstance(count, (int, float)) or not 0 < count < math.inf:
        return _MOST_WHOLE_BYTES
    return min(_RANGES_COST_BYTES + int(count) * _RANGES_COST_BYTES_A_FRAME, _MOST_WHOLE_BYTES)


def open_source(
    source: Any, options: Options, deadline: Deadline, is_video: bool = False, whole_up_to: int = 0
) -> Blob:
    """A video may be numbered files, and a remote one may be fetched only as far as it is read."""
    source = unwrap(source)
    if isinstance(source, Opened):
        if isinstance(source.outcome, MediaError):
            raise source.outcome
        return source.outcome
    if isinstance(source, (bytes, bytearray, memoryview)):
        return MemoryBlob(bytes(source))
    if hasattr(source, "read"):
        return copy_stream(source, options, deadline)
    if not isinstance(source, str) or not source:
        raise InvalidElementError("expected a path, URL, base64 text, bytes or a file object")
    if is_inline(source):
        return MemoryBlob(inline_bytes(source, options))
    if not is_remote(source):
        path = local.path_of(source)
        numbered = open_pattern(path, options) if is_video else None
        return numbered or local.open_file(path, options)
    wanted = Wanted(source, is_video, whole_up_to)
    return prefetch.take(wanted, options, deadline) or _open_url(wanted, options, deadline)


def is_downloaded(source: Any) -> bool:
    name = unwrap(source)
    return isinstance(name, str) and is_remote(name)


def downloading_ahead(
    sources: Iterable[tuple[Any, bool] | tuple[Any, bool, int]], options: Options, width: int
) -> AbstractContextManager[None]:
    """Start on the remote ones among the block's sources.

    Each comes with its ``is_video``, and may come with its ``whole_up_to``.
    """
    # With a cache, a video's identity may be all that is needed.
    wanted = [
        Wanted(unwrap(source), bool(is_video), sum(size) if options.cache_dir is None else 0)
        for source, is_video, *size in sources
        if is_downloaded(source) and not unwrap(source).startswith(("tar://", "zip://"))
    ]
    return prefetch.downloading(wanted, _open_ahead, options, width)


def _open_ahead(wanted: Wanted, options: Options, deadline: Deadline) -> Blob:
    blob = _open_url(wanted, options, deadline)
    if options.cache_dir is None:  # or else its identity may be all that is needed
        try:
            blob.fetch_ahead()
        except BaseException:
            blob.close()
            raise
    return blob


def _open_url(wanted: Wanted, options: Options, deadline: Deadline) -> Blob:
    # Imported here: requests is slow to load, and most runs never need it.
    from qwen_vl_safe._sources import archives, filesystems, http, http_client

    if (member := archives.member_in(wanted.url)) is not None:
        return archives.open_member(member, options, deadline)
    if wanted.url.lower().startswith(("http://", "https://")):
        return http.open_http(http_client.Address(wanted.url), wanted, options, deadline)
    return filesystems.open_fsspec_url(wanted, options, deadline)

"""What differs between the PyAV releases that we support."""

from __future__ import annotations

import io
import re
from typing import Any

import av

_RELEASE = tuple(map(int, av.__version__.split(".")[:2]))
MAJOR = _RELEASE[0]

# Keywords for ``reformat``, which before 17 has no threads.
ONE_THREAD: dict[str, Any] = {"threads": 1} if MAJOR >= 17 else {}
# Keywords for ``av.open``. From 19 on it is lenient with tags by itself.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if MAJOR < 19 else {}
HAS_INDEX_ENTRIES = MAJOR >= 17
HAS_PACKET_SIDE_DATA = MAJOR >= 16
# Before that, ``av.open(options=...)`` crashes if probing finds a stream that the header lacks.
TAKES_OPTIONS_FOR_ANY_FORMAT = _RELEASE >= (17, 1)

# Matroska's ChromaSitingHorz and ChromaSitingVert: 1 is on the first luma sample, 2 is half way.
_CHROMA_SITING = re.compile(rb"\x55\xb7\x81([\x01\x02])\x55\xb8\x81([\x01\x02])")
_CHROMA_LOCATIONS = {(1, 2): "left", (2, 2): "center", (1, 1): "topleft", (2, 1): "top"}


def open_container(
    file: Any, demuxing: dict[str, str] | None = None, **settings: Any
) -> av.container.InputContainer:
    """Opens a user's video from a file object, in the same way on every PyAV.

    With no protocol allowed, nothing in the file can make FFmpeg open another.
    """
    demuxing = {**(demuxing or {}), "protocol_whitelist": "none"}
    container: av.container.InputContainer = av.open(
        file, "r", container_options=demuxing, **_LENIENT_TAGS, **settings
    )
    return container


def chroma_location(stream: av.VideoStream) -> str:
    """PyAV does not show it, so it is read back from a Matroska header written for the stream."""
    try:
        with av.open(header := io.BytesIO(), "w", format="matroska") as container:
            container.add_stream_from_template(stream, opaque=True)
            container.start_encoding()
    except ValueError:  # Matroska cannot hold this codec, as it does all that state a location
        return "unknown"
    found = _CHROMA_SITING.search(header.getvalue())
    return _CHROMA_LOCATIONS[found[1][0], found[2][0]] if found else "unknown"

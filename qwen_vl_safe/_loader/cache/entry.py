"""One clip as a file: its 8-bit frames, a description in JSON, and two numbers that close it.

    | frame 0 | frame 1 | ... | description | its length | its CRC-32 |

The description holds a checksum of the frames. Entries are disposable, so there is no migration:
the release is part of every key, and no release reads another's.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from dataclasses import asdict
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._video.clip import Clip, Timing
from qwen_vl_safe.repairs import Repair

Cached = tuple[Clip, list[Repair]]

_VERSION = 1
_CLOSING = struct.Struct("<II")
_WORDS_IN_BLOCK = 512
_STEP_BYTES = 1 << 19  # stays in the processor's cache from the read to the conversion


class TornEntryError(Exception):
    """The file is not an entry as it was written."""


def size_of(cached: Cached) -> int:
    """An upper bound on the entry's size in bytes."""
    return cached[0].frames.numel() + len(_describe(cached, "", 2**32)) + _CLOSING.size + 64


def write(file: BinaryIO, key: str, cached: Cached) -> None:
    values = cached[0].frames.numpy().reshape(-1)
    buffer, checksum = np.empty(_STEP_BYTES, np.uint8), 0
    for start in range(0, len(values), _STEP_BYTES):
        step = values[start : start + _STEP_BYTES]
        if step.dtype != np.uint8:
            np.copyto(buffer[: len(step)], step, "unsafe")  # they are whole numbers
            step = buffer[: len(step)]
        checksum = _checksum(step, checksum)
        file.write(step.data)
    description = _describe(cached, key, checksum)
    file.write(description + _CLOSING.pack(len(description), zlib.crc32(description)))


def read(file: Any, key: str, dtype: str) -> Cached:
    import torch

    stored = _description(file)
    if (stored["version"], stored["key"]) != (_VERSION, key):
        raise TornEntryError("it belongs to another key")
    frames = np.empty(stored["shape"], dtype)
    values, buffer, checksum = frames.reshape(-1), np.empty(_STEP_BYTES, np.uint8), 0
    file.seek(0)
    for start in range(0, len(values), _STEP_BYTES):
        out = values[start : start + _STEP_BYTES]
        step = out if out.dtype == np.uint8 else buffer[: len(out)]
        if file.readinto(step.data) != len(step):
            raise TornEntryError("its frames are cut short")
        checksum = _checksum(step, checksum)
        if step is not out:
            np.copyto(out, step)
    if checksum != stored["checksum"]:
        raise TornEntryError("its frames are corrupt")
    timing = Timing(
        stored["metadata"], stored["sample_fps"], stored["seconds"], stored["evenly_timed"]
    )
    source_size = stored["source_size"] and Size(*stored["source_size"])
    clip = timing.clip(torch.from_numpy(frames), source_size, frozenset(stored["repaired_slots"]))
    return clip, [Repair(**repair) for repair in stored["repairs"]]


def _describe(cached: Cached, key: str, checksum: int) -> bytes:
    clip, repairs = cached
    description = {
        "version": _VERSION,
        "key": key,
        "checksum": checksum,
        "shape": list(clip.frames.shape),
        "source_size": clip.source_size,
        "metadata": clip.metadata,
        "sample_fps": clip.sample_fps,
        "seconds": clip.seconds,
        "evenly_timed": clip.evenly_timed,
        "repaired_slots": sorted(clip.repaired_slots),
        "repairs": [asdict(repair) for repair in repairs],
    }
    return json.dumps(description).encode()


def _description(file: BinaryIO) -> Any:
    end = file.seek(0, os.SEEK_END) - _CLOSING.size
    file.seek(max(0, end))
    length, checksum = _CLOSING.unpack(file.read().ljust(_CLOSING.size, b"\0"))
    file.seek(max(0, end - length))
    text = file.read(length) if 0 < length <= end else b""
    if not text or zlib.crc32(text) != checksum:
        raise TornEntryError("its description is cut off or corrupt")
    return json.loads(text)


def _checksum(data: NDArray[np.uint8], before: int) -> int:
    """A CRC of each 4 KiB block's sum. A CRC of the bytes would take longer than reading them."""
    whole = len(data) - len(data) % (8 * _WORDS_IN_BLOCK)
    sums = data[:whole].view(np.uint64).reshape(-1, _WORDS_IN_BLOCK).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data, before))

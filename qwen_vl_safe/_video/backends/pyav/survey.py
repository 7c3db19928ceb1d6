"""What PyAV can tell another backend about a file, so that it only has to supply the pixels."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from qwen_vl_safe._request.orientation import UPRIGHT, Pixels
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends.protocol import ReadSettings, Survey
from qwen_vl_safe._video.backends.pyav.reader import PyAVReader

_ONLY_KEYFRAMES = ("mjpeg", "prores", "png")


def survey(blob: Blob, settings: ReadSettings) -> Survey:
    with closing(PyAVReader(blob, settings)) as reader:
        reader.settle()
        first: dict[int, Pixels] = {}
        if not reader.timeline.lost[0]:
            reader.read([0], first.__setitem__)
        index, layout, table = reader.index, reader.layout, reader.layout.table
        packets = np.arange(len(table))
        closed_gops = np.array_equal(
            layout.start_of(packets), np.maximum.accumulate(packets * table.keyframe)
        )
        # An MP4 without a list of keyframes calls every frame one.
        true_keyframes = not table.keyframe.all() or index.codec in _ONLY_KEYFRAMES
        return Survey(
            index.format,
            reader.timeline,
            index.stored_size,
            reader.converter.orientation or UPRIGHT,
            first.get(0),
            index.stream_index,
            index.is_first_video_stream,
            ordered_by_timestamps=layout.seekable,
            seeks_reliably=index.format in ("mov", "matroska")
            and layout.seekable
            and closed_gops
            and true_keyframes
            and not (table.hidden.any() or table.parameters_change),
            looks_different=bool(index.look.differences()),
        )

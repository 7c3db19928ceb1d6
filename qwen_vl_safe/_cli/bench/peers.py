"""What a careful engineer would write by hand with each library.

Each is given the frame indices and yields those frames, either seeking or decoding in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._video.pyav.versions import ONE_THREAD

Peer = Callable[[str, list[int], int, Deadline], Iterator[Pixels]]


def _torchcodec(seek_mode: str) -> Peer:
    def frames(path: str, indices: list[int], threads: int, _: Deadline) -> Iterator[Pixels]:
        from torchcodec.decoders import VideoDecoder

        # It decides by itself, frame by frame, whether to seek or to decode on.
        decoder = VideoDecoder(
            path, dimension_order="NHWC", num_ffmpeg_threads=threads, seek_mode=seek_mode
        )
        return (decoder[index].numpy() for index in indices)

    return frames


def _opencv(seek: bool) -> Peer:
    def frames(path: str, indices: list[int], threads: int, deadline: Deadline) -> Iterator[Pixels]:
        import cv2

        cv2.setNumThreads(threads)
        capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
        position = 0
        for index in indices:
            deadline.check("decoding")
            if seek:
                capture.set(cv2.CAP_PROP_POS_FRAMES, index)
                position = index
            while position <= index:
                position += 1
                if not capture.grab():
                    raise EOFError(f"OpenCV gives no frame {index}")
            yield np.asarray(cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB))

    return frames


def _pyav(seek: bool) -> Peer:
    def frames(path: str, indices: list[int], threads: int, deadline: Deadline) -> Iterator[Pixels]:
        converter = VideoReformatter()
        with av.open(path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count, stream.codec_context.thread_type = threads, "AUTO"
            step = 1 / float(stream.guessed_rate or 25) / float(stream.time_base or 1)
            decoded = container.decode(stream)
            for index in indices:
                deadline.check("decoding")
                target = (stream.start_time or 0) + index * step
                if seek:
                    container.seek(round(target), stream=stream)
                    decoded = container.decode(stream)
                frame = next(each for each in decoded if (each.pts or 0) > target - step / 2)
                rgb = converter.reformat(frame, format="rgb24", **ONE_THREAD)
                yield np.asarray(rgb.to_ndarray(), np.uint8)

    return frames


# A variant is given up once it has taken longer than an earlier one, so the bounded one leads.
PEERS: dict[str, dict[str, Peer]] = {
    "torchcodec": {mode: _torchcodec(mode) for mode in ("exact", "approximate")},
    "opencv": {"in order": _opencv(False), "seek": _opencv(True)},
    "pyav": {"in order": _pyav(False), "seek": _pyav(True)},
}

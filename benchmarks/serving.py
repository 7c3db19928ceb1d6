"""Our loaders for vLLM beside its own, in CPU time on one core.

    $HOST_ENVS/vllm/bin/python -m benchmarks.serving [--footage FILE] [--only TEXT]

It runs in the environment that `make hosts` leaves. Only the loader is timed, and not the resize
that the processor makes after every loader but safe_as_trained.
"""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import workloads
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.worker import keep_memory_warm, use_one_heap
from qwen_vl_safe._frameworks.vllm import names, plugin
from qwen_vl_safe._runtime import process_cache
from tests.frameworks.real.serving import VARIABLES

SLOW_S = 30  # a loader that takes longer is timed only once
SHORT_ROUNDS_FACTOR = 3  # short clips are the noisiest, and more rounds of them cost little


class Media(workloads.Media):
    def clips(self):
        """Each with the most frames to sample."""
        return {
            "720p, 20 s": (self._clip("h264_720p.mp4"), 768),
            "360p, 60 s": (self._clip("h264_360p.mp4"), 768),
            "1080p without B-frames, 10 s": (self._clip("h264_1080p.mp4"), 768),
            # On a long video, the cost of seeking depends on how far apart the keyframes are.
            "10 minutes, a keyframe every 3 s": (
                self._looped(30, "h264_720p_keyframes_3s.mp4"),
                32,
            ),
            "10 minutes, a keyframe every 10 s": (self._looped(30), 32),
        }


def timed(load):
    process_cache.clear()
    start = time.process_time()
    result = load()
    return time.process_time() - start, result


def row(registry, path, most_frames, rounds):
    data = Path(path).read_bytes()
    loaders = [
        partial(registry.load(name).load_bytes, data, max_frames=most_frames, **keys)
        for name, keys in [
            ("qwen3_vl", {"backend": "opencv"}),
            ("qwen3_vl", {"backend": "torchcodec", "num_ffmpeg_threads": 1}),
            (names.QWEN3, {}),
            (names.AS_TRAINED, {"image_patch_size": 16}),
        ]
    ]
    first_s, results = zip(*map(timed, loaders), strict=True)
    assert np.array_equal(results[1][0], results[2][0]), "the frames differ from torchcodec's"
    del results
    if max(first_s) <= SLOW_S:
        rounds *= SHORT_ROUNDS_FACTOR
    turns = [
        [s if s > SLOW_S else timed(load)[0] for s, load in zip(first_s, loaders, strict=True)]
        for _ in range(rounds)
    ]
    opencv, torchcodec, ours, as_trained = map(statistics.median, zip(*turns, strict=True))
    seconds = (f"{each:.2f}" for each in (opencv, torchcodec, ours, as_trained))
    return *seconds, f"{opencv / ours:.1f}, {torchcodec / ours:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--footage", type=Path, help="make the clips from this video")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="just the rows whose name contains this")
    arguments = parser.parse_args()
    use_one_heap()
    clips = Media(Path("build/bench-media"), arguments.footage).clips()
    os.environ.update(VARIABLES, QWEN_VL_SAFE_THREADS="1", OPENCV_FFMPEG_THREADS="1")
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    from vllm.multimodal.video import VIDEO_LOADER_REGISTRY

    plugin.register()
    keep_memory_warm(10**9)
    rows = [
        (name, *row(VIDEO_LOADER_REGISTRY, *clip, arguments.rounds))
        for name, clip in clips.items()
        if arguments.only in name
    ]
    heads = ("opencv, s", "torchcodec, s", "`safe_qwen3_vl`, s", "`safe_as_trained`, s")
    print(*table(("Video", *heads, "Gain over the two"), rows), sep="\n")


if __name__ == "__main__":
    main()

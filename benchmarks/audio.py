"""Sound, beside qwen_omni_utils: python -m benchmarks.audio

The CPU time includes that of upstream's FFmpeg process. It needs Python 3.11 and FFmpeg's command.
"""

import argparse
import statistics
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import qwen_omni_utils

import qwen_vl_safe as safe
from benchmarks.repeated_media import made
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.worker import cpu_seconds, watching_peak
from qwen_vl_safe._runtime import process_cache
from tests.support import sounds

MEDIA = Path("build/bench-media/sounds")
FORMATS = {
    "WAV": "stereo.wav",
    "FLAC": "stereo.flac",
    "MP3": "stereo.mp3",
    "AAC in a video": "aac.mp4",
}
# The file's seconds, and the range.
WORK = {"30 s": (30, None), "10 min": (600, None), "30 s of 10 min": (600, (300, 330))}
LEAST_TURN_S = 0.3  # the clock of a child process ticks every 10 ms


def conversation(name, seconds, span):
    is_video = name in sounds.VIDEOS
    settings = (sounds.FILES | sounds.VIDEOS)[name]
    picture = {"picture_from": 0} if is_video else {}

    def write(draft):
        sounds.write(draft, *settings, seconds=seconds, **picture)

    kind = "video" if is_video else "audio"
    part = {"type": kind, kind: str(made(MEDIA / f"{seconds}-{name}", write))}
    part |= {f"{kind}_start": span[0], f"{kind}_end": span[1]} if span else {}
    return [{"role": "user", "content": [part]}]


def turn(load):
    start, calls = cpu_seconds(), 0
    while not calls or cpu_seconds() - start < LEAST_TURN_S:
        process_cache.clear()
        load()
        calls += 1
    return (cpu_seconds() - start) / calls


def megabytes_beyond_output(load):
    with watching_peak() as peak:
        (samples,) = load()
    return "" if peak.rise_bytes is None else f"{(peak.rise_bytes - samples.nbytes) / 1e6:.0f}"


def row(messages, rounds):
    sides = [partial(each.process_audio_info, messages, True) for each in (qwen_omni_utils, safe)]
    np.testing.assert_allclose(*(side()[0] for side in sides), atol=1 / 32768, rtol=0)
    turns = [[turn(side) for side in sides] for _ in range(rounds)]
    theirs, ours = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
    memory = map(megabytes_beyond_output, sides)
    return f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:.1f}", *memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_known_args()[0].rounds
    warnings.simplefilter("ignore")  # librosa warns of every video
    MEDIA.mkdir(parents=True, exist_ok=True)
    rows = [
        (f"{title}, {work}", *row(conversation(name, *WORK[work]), rounds))
        for title, name in FORMATS.items()
        for work in WORK
    ]
    heads = ("Sound", "Upstream, ms", "Ours, ms", "Times as fast", "Upstream, MB", "Ours, MB")
    print(*table(heads, rows), sep="\n")


if __name__ == "__main__":
    main()

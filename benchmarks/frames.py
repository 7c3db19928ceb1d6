"""Frames in order, and HDR: python -m benchmarks.frames [--footage FILE] [--only order|hdr]

Each figure is CPU time on one thread. Run it with warm memory, as ``make bench`` does.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av
import torch

import qwen_vl_safe as safe
from benchmarks.repeated_media import made
from benchmarks.repeated_work import Row, cpu_seconds, parse_arguments, print_rows
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size

MEDIA = Path("build/bench-media/frames")
SETTINGS = {"threads": 1, "cache_dir": None}
CLIP_FRAMES, FIRST_READ, FRAMES_READ = 100, 20, 64
X264 = {"preset": "veryfast", "g": "250"}
CLIPS = {
    "H.264, 720p": (Size(720, 1280), "libx264", X264),
    "H.264, 360p": (Size(360, 640), "libx264", X264),
    "HEVC, 360p": (Size(360, 640), "libx265", {"preset": "fast", "x265-params": "log-level=none"}),
    "AV1, 480p, a keyframe every 2": (Size(480, 640), "libsvtav1", {"g": "2", "preset": "12"}),
}
HDR_FRAMES, BT2020 = 4, 9
TRANSFERS = {"PQ": 16, "HLG": 18}


def pictures(footage: Path | None, size: Size, count: int):
    if footage is None:
        return synthetic.footage(size, count)
    with av.open(str(footage)) as source:
        frames = list(islice(source.decode(video=0), count))
    shape = {"height": size.height, "width": size.width, "format": "rgb24"}
    return (frame.to_ndarray(**shape) for frame in islice(cycle(frames), count))


def order_rows(folder: Path, footage: Path | None, rounds: int) -> Iterator[Row]:
    """Each side has its file open already. A turn starts with a jump back, as a new pass does."""
    from torchcodec.decoders import VideoDecoder

    def ours(video, windows):
        for window in windows:
            yield video.read(window).data

    def theirs(decoder, windows):
        for window in windows:
            yield decoder.get_frames_in_range(window.start, window.stop).data

    def turn(read, source, windows):
        for _ in read(source, windows):
            pass

    for name, (size, codec, settings) in CLIPS.items():

        def write(draft, size=size, codec=codec, settings=settings):
            synthetic.encode(draft, pictures(footage, size, CLIP_FRAMES), 25, codec, settings)

        path = made(folder / f"{codec}_{size.height}.mp4", write)
        decoder = VideoDecoder(path, num_ffmpeg_threads=1)
        with safe.open_video(path, options=safe.Options(**SETTINGS)) as video:
            for length, way in ((1, "One frame at a time"), (8, "Windows of 8")):
                starts = range(FIRST_READ, FIRST_READ + FRAMES_READ, length)
                windows = [range(start, start + length) for start in starts]
                assert all(map(torch.equal, ours(video, windows), theirs(decoder, windows)))
                seconds = cpu_seconds(
                    rounds,
                    ours=partial(turn, ours, video, windows),
                    theirs=partial(turn, theirs, decoder, windows),
                )
                ms = {side: 1000 * each / FRAMES_READ for side, each in seconds.items()}
                yield (
                    f"{way}, over torchcodec: {name}",
                    "at most 1.25",
                    ms["ours"] / ms["theirs"],
                    f"{ms['ours']:.2f} ms against {ms['theirs']:.2f} ms",
                )


def write_hdr(footage: Path | None, transfer: int, draft: Path) -> None:
    """10-bit HEVC, as a phone records. The footage's signal is only tagged as HDR."""
    with av.open(str(draft), "w") as out:
        settings = {"preset": "ultrafast", "x265-params": "log-level=none"}
        stream = out.add_stream("libx265", rate=25, options=settings)
        stream.width, stream.height, stream.pix_fmt = 1920, 1080, "yuv420p10le"
        encoder = stream.codec_context
        encoder.color_trc, encoder.color_primaries, encoder.colorspace = transfer, BT2020, BT2020
        for pixels in pictures(footage, Size(1080, 1920), HDR_FRAMES):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        out.mux(stream.encode())


def hdr_rows(folder: Path, footage: Path | None, rounds: int) -> Iterator[Row]:
    def read(path, **appearance):
        with safe.open_video(path, options=safe.Options(**SETTINGS, **appearance)) as video:
            return video.read(range(HDR_FRAMES)).data

    for name, transfer in TRANSFERS.items():
        path = made(folder / f"{name}.mp4", partial(write_hdr, footage, transfer))
        sides = {"mapped": partial(read, path), "stored": partial(read, path, appearance="stored")}
        assert not torch.equal(sides["mapped"](), sides["stored"]())
        ms = {side: 1000 * s / HDR_FRAMES for side, s in cpu_seconds(rounds, **sides).items()}
        yield (
            f"A 1080p {name} frame, ms more than stored",
            "at most 30",
            ms["mapped"] - ms["stored"],
            f"{ms['mapped']:.0f} ms against {ms['stored']:.0f} ms",
        )


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=9)
    os.environ["SVT_LOG"] = "0"
    torch.set_num_threads(1)
    folder = MEDIA / (arguments.footage.stem if arguments.footage else "generated")
    folder.mkdir(parents=True, exist_ok=True)
    given = (folder, arguments.footage, arguments.rounds)
    print_rows({"order": order_rows(*given), "hdr": hdr_rows(*given)}, arguments.only)


if __name__ == "__main__":
    main()

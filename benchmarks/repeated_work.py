"""The cache, the kept index and remote reads: python -m benchmarks.repeated_work [--footage FILE]

Run it with warm memory, as ``make bench`` does.
"""

from __future__ import annotations

import argparse
import logging
import os
import random
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from benchmarks import repeated_media, workloads
from benchmarks.repeated_media import FRAGMENTED, ROBOT_FPS
from qwen_vl_safe._cli.bench import contenders
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._runtime import process_cache
from tests.support.server import Server, stored

Row = tuple[str, str, float, str]  # the work, the target, the figure, and what lies behind it

ONE_THREAD = safe.Options(threads=1, cache_dir=None)
FIVE_SECONDS = {"video_start": 302.0, "video_end": 307.0}
LATENCY_S, FRAME_URLS = 0.1, 32


def cpu_seconds(rounds: int, **calls: Callable[[], object]) -> dict[str, float]:
    """Medians. The calls take turns, after one round that does not count."""
    spent: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.process_time()
            output = call()
            spent[name].append(time.process_time() - start)
            del output
    return {name: statistics.median(times[1:]) for name, times in spent.items()}


def cache_rows(every, rounds: int) -> Iterator[Row]:
    for name, least in ((workloads.H264[0], 12), (workloads.LONG, 60)):
        workload, number = every[name], iter(range(10**6))
        with tempfile.TemporaryDirectory(dir="build") as folder:

            def load(cache: str | None, workload=workload, folder=folder):
                process_cache.clear()
                options = safe.Options(threads=1, cache_dir=cache and Path(folder, cache))
                return safe.fetch_video(workload.part, workload.patch_size, options=options)

            def miss(number=number, load=load, folder=folder):
                count = next(number)
                shutil.rmtree(Path(folder, str(count - 1)), ignore_errors=True)  # as eviction does
                return load(str(count))

            assert torch.equal(load("hits"), load(None)) and torch.equal(load("hits"), load(None))
            seconds = cpu_seconds(
                min(rounds, 3) if name == workloads.LONG else 3 * rounds,
                plain=partial(load, None),
                miss=miss,
                hit=partial(load, "hits"),
            )
        readers = {
            r: partial(contenders.load_upstream, workload, r, 1) for r in ("torchcodec", "decord")
        }
        upstream = min(cpu_seconds(1 if name == workloads.LONG else rounds, **readers).values())
        hit, plain, added = seconds["hit"], seconds["plain"], seconds["miss"] - seconds["plain"]
        yield (
            f"Cache hit over upstream: {name}",
            f"at least {least}",
            upstream / hit,
            f"{hit:.3f} s against {upstream:.2f} s",
        )
        yield (
            f"What a miss adds, %: {name}",
            "at most 10",
            100 * added / plain,
            f"{added:.3f} s on {plain:.2f} s",
        )


def one_frame_rows(folder: Path, rounds: int) -> Iterator[Row]:
    from torchcodec.decoders import VideoDecoder

    def ours(path: str, indices: list[int]) -> list[torch.Tensor]:
        return [
            safe.fetch_frames(path, [n / ROBOT_FPS], 1e-4, options=ONE_THREAD).data for n in indices
        ]

    def theirs(decoder: VideoDecoder, indices: list[int]) -> list[torch.Tensor]:
        return [decoder.get_frames_at([n]).data for n in indices]

    def turn(read: Callable[[list[int]], object], frames: int) -> object:
        """Frames of its own, so that neither side warms a cache for the other."""
        return read(chance.sample(range(frames), reads))

    # Turns are short, since a shared machine's speed drifts within seconds.
    calls, reads, chance = {}, 20, random.Random(0)
    for frames in (6000, 60_000):
        path = repeated_media.robot_video(folder, frames)
        path.read_bytes()  # into the page cache
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)  # as LeRobot's
        sides = {"ours": partial(ours, str(path)), "theirs": partial(theirs, decoder)}
        indices = chance.sample(range(frames), 100)
        assert all(map(torch.equal, sides["ours"](indices), sides["theirs"](indices)))
        calls |= {f"{name}{frames}": partial(turn, read, frames) for name, read in sides.items()}
    ms = {name: 1000 * s / reads for name, s in cpu_seconds(40 * rounds, **calls).items()}
    ours, theirs, shorter = ms["ours60000"], ms["theirs60000"], ms["ours6000"]
    yield (
        "One AV1 frame of 60,000, over an open torchcodec decoder",
        "at most 1.25",
        ours / theirs,
        f"{ours:.2f} ms against {theirs:.2f} ms",
    )
    yield (
        "The same, over one frame of 6,000",
        "at most 1.15",
        ours / shorter,
        f"against {shorter:.2f} ms",
    )


def second_range_seconds(path: Path) -> float:
    process_cache.clear()
    safe.fetch_video({"video": path, "video_end": 0.2}, 16, options=ONE_THREAD)
    start = time.process_time()
    safe.fetch_video({"video": path, "video_start": 42, "video_end": 47}, 16, options=ONE_THREAD)
    return time.process_time() - start


def second_range_rows(folder: Path, clip: Path, rounds: int) -> Iterator[Row]:
    for name, suffix, muxer in (
        ("MKV", "mkv", {}),
        ("TS", "ts", {}),
        ("fragmented MP4", "mp4", FRAGMENTED),
    ):
        paths = [
            repeated_media.repeated(
                clip, folder / f"{clip.parent.name}_x{loops}.{suffix}", loops, muxer
            )
            for loops in (3, 30)
        ]
        turns = [[second_range_seconds(path) for path in paths] for _ in range(3 * rounds)]
        short, long = map(statistics.median, zip(*turns, strict=True))
        yield (
            f"A second 5 s of {name}: 10 minutes over 1",
            "at most 1.15",
            long / short,
            f"{long:.3f} s against {short:.3f} s",
        )


def remote_rows(path: Path) -> Iterator[Row]:
    data = path.read_bytes()
    expected = safe.fetch_video({"video": path, **FIVE_SECONDS})
    with Server() as server:
        assert torch.equal(
            safe.fetch_video({"video": server.url("/a", stored(data)), **FIVE_SECONDS}), expected
        )
        yield (
            "5 s of a 10-minute MP4 over HTTP, % fetched",
            "at most 5",
            100 * server.bytes_sent / len(data),
            f"{len(server.requests['/a'])} requests",
        )
    sizes = bytes_from_s3(data, expected)
    yield "The same from S3, %", "at most 5", 100 * sum(sizes) / len(data), f"{len(sizes)} requests"


def bytes_from_s3(data: bytes, expected: torch.Tensor) -> list[int]:
    import flask
    import s3fs
    from moto.server import ThreadedMotoServer

    (store := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    os.environ.update(
        AWS_ENDPOINT_URL="http://{}:{}".format(*store.get_host_and_port()),
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_EC2_METADATA_DISABLED="true",
    )
    sizes = []

    def count(_, response):
        if flask.request.method == "GET":
            sizes.append(response.content_length or 0)

    try:
        s3fs.S3FileSystem().mkdir("clips")
        s3fs.S3FileSystem().pipe("clips/a.mp4", data)
        with flask.request_finished.connected_to(count):
            assert torch.equal(
                safe.fetch_video({"video": "s3://clips/a.mp4", **FIVE_SECONDS}), expected
            )
    finally:
        store.stop()
    return sizes


class TimedLists:
    """Ours and upstream's in turn, with their default threads."""

    def __init__(self, urls: list[str], rounds: int) -> None:
        self.urls, self.rounds = urls, rounds

    def __len__(self) -> int:
        return 2 * (self.rounds + 1)

    def __getitem__(self, index: int) -> float:
        import qwen_vl_utils

        qwen_vl_utils.vision_process.MAX_NUM_WORKERS_FETCH_VIDEO = 8  # its default
        start = time.perf_counter()
        (qwen_vl_utils if index % 2 else safe).fetch_video({"video": self.urls})
        return time.perf_counter() - start


def overlap_rows(rounds: int) -> Iterator[Row]:
    answer = stored(repeated_media.small_jpeg(), delay_s=LATENCY_S)
    with Server() as server:
        urls = [server.url(f"/{number}.jpg", answer) for number in range(FRAME_URLS)]
        times = list(DataLoader(TimedLists(urls, rounds), None, num_workers=1))
    ours, upstream = statistics.median(times[2::2]), statistics.median(times[3::2])
    yield (
        "32 frame URLs at 100 ms in a DataLoader worker, wall time over upstream's",
        "at most 1",
        ours / upstream,
        f"{ours:.2f} s against {upstream:.2f} s",
    )


def print_rows(groups: dict[str, Iterator[Row]], only: str) -> None:
    rows = []
    for name in filter(partial(re.search, only), groups):
        for work, target, figure, detail in groups[name]:
            bound = float(target.split()[-1])
            met = figure >= bound if "least" in target else figure <= bound
            rows.append((work, target, f"{figure:.3g}", detail, "yes" if met else "NO"))
    print(*table(("Work", "Target", "Measured", "From", "Met"), rows), sep="\n")


def parse_arguments(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--footage", type=Path, help="encode the clips from this video")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", default="", help="just the groups whose name matches this")
    return parser.parse_known_args()[0]


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5)
    os.environ.update(SVT_LOG="0", no_proxy="127.0.0.1")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    every = workloads.Media(Path("build/bench-media"), arguments.footage).workloads()
    (folder := Path("build/bench-media/repeated").absolute()).mkdir(exist_ok=True)
    clip, long = (Path(every[name].part["video"]) for name in (workloads.H264[0], workloads.LONG))
    groups = {
        "overlap": overlap_rows(arguments.rounds),
        "cache": cache_rows(every, arguments.rounds),
        "frame": one_frame_rows(folder, arguments.rounds),
        "range": second_range_rows(folder, clip, arguments.rounds),
        "remote": remote_rows(long),
    }
    print_rows(groups, arguments.only)


if __name__ == "__main__":
    main()

"""Remote reads and large archives: python -m benchmarks.stores [--only GROUPS]

The server is on loopback. It waits 50 ms before each answer, and all its connections share
100 MB/s. Time spent fetching is the wall time of a load's opening of the URL and of its ranges.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pytest
import requests
import torch

import qwen_vl_safe as safe
from benchmarks import repeated_media
from benchmarks.repeated_work import ONE_THREAD, Row, cpu_seconds, print_rows
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._sources import archives, http
from qwen_vl_safe._sources.ranged import RangedBlob
from tests.support import stores
from tests.support.server import Server, reply, stored

LATENCY_S, BYTES_PER_S, PIECE_BYTES = 0.05, 100e6, 1 << 18
# The length, the sample, and the seconds that its ranges take if they go one after another.
SAMPLES = [
    (20, {}, 1.2),
    (20, {"nframes": 8}, 2.3),
    (120, {"nframes": 32}, 8.5),
    (600, {"nframes": 32}, 3.6),
    (600, {"nframes": 8}, 1.1),
]
SHARDS, SHARD_MEMBERS, IMAGES = 200, 5000, 100


class Link:
    """Sends bodies at one rate for all connections together, and counts what really goes out."""

    def __init__(self) -> None:
        self.bytes_sent, self._free_at, self._lock = 0, 0.0, threading.Lock()

    def serving(self, data: bytes):
        return stored(memoryview(data), delay_s=LATENCY_S, send=self._send)

    def _send(self, status: int, body: memoryview, **headers: str):
        def answer(handler) -> None:
            reply(status, b"", len(body), **headers)(handler)
            begun = time.perf_counter()
            for start in range(0, len(body), PIECE_BYTES):
                piece = body[start : start + PIECE_BYTES]
                with self._lock:
                    due = self._free_at = max(self._free_at, begun) + len(piece) / BYTES_PER_S
                    self.bytes_sent += len(piece)
                time.sleep(max(0.0, due - time.perf_counter()))
                handler.wfile.write(piece)
            handler.close_connection = False

        return answer


def load(source: object, sample: dict) -> torch.Tensor:
    process_cache.clear()
    part = {"video": source, "min_pixels": 1, "max_pixels": 5000, **sample}
    return safe.fetch_video(part, options=ONE_THREAD)


def download(url: str) -> None:
    with requests.get(url, stream=True) as response, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(response.raw, file, PIECE_BYTES)


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def fetching_seconds(url: str, sample: dict) -> float:
    spent = []

    def timed(function: Callable) -> Callable:
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(http, "open_http", timed(http.open_http))
        patch.setattr(RangedBlob, "_fill", timed(RangedBlob._fill))
        load(url, sample)
    return sum(spent)


def range_rows(folder: Path, rounds: int) -> Iterator[Row]:
    for length, sample, one_by_one_s in SAMPLES:
        path, link = repeated_media.web_video(folder, length), Link()
        with Server() as server:
            url = server.url("/a.mp4", link.serving(path.read_bytes()))
            assert torch.equal(load(url, sample), load(path, sample))
            cost = f"{len(server.requests['/a.mp4'])} requests"
            cost += f", {link.bytes_sent / path.stat().st_size:.0%} of the bytes"
            fetching = [fetching_seconds(url, sample) for _ in range(rounds)]
            whole = statistics.median(wall_seconds(partial(download, url)) for _ in range(3))
        ours = statistics.median(fetching)
        name = f"{length} s, {path.stat().st_size / 1e6:.0f} MB, {sample or 'the default sample'}"
        detail = f"{ours:.3f} s against {whole:.3f} s whole; {cost}"
        cheaper = min(whole, one_by_one_s)
        yield f"Fetching {name}, over the cheaper way", "at most 1.2", ours / cheaper, detail
        if (length, sample) == (600, {"nframes": 32}):
            yield "The same, over a whole download", "at most 0.5", ours / whole, ""


def store_rows(folder: Path) -> Iterator[Row]:
    path, sample, videos = repeated_media.web_video(folder, 120), {"nframes": 16}, 4
    data, expected = path.read_bytes(), load(path, sample)
    with Server() as server:
        target = server.url("/a.mp4", (link := Link()).serving(data))
        assert torch.equal(load(server.url("/b", reply(302, Location=target)), sample), expected)
        followed, ranges = len(server.requests["/b"]), len(server.requests["/a.mp4"])
        yield "Redirects followed for one video", "at most 1", followed, f"{ranges} ranges"
    over_http = link.bytes_sent
    for scheme, kind in (("hf", stores.Hub), ("oss", stores.OSS)):
        with Server() as server, pytest.MonkeyPatch.context() as patch:
            store = kind(server, patch, (link := Link()).serving)
            for number in range(videos):
                assert torch.equal(load(store.put(f"{number}.mp4", data), sample), expected)
        each = link.bytes_sent / videos
        detail = f"{each / 1e6:.1f} MB of {len(data) / 1e6:.0f}"
        yield f"{scheme}://, bytes over HTTP's", "at most 1.2", each / over_http, detail
        yield (
            f"{scheme}://, API calls for each video in a folder of {stores.FOLDER_SIZE:,}",
            "at most 2",
            store.api_calls() / videos,
            f"{store.api_calls()} for {videos} videos",
        )


def archive_rows(folder: Path, rounds: int) -> Iterator[Row]:
    def read(kind: str, paths: list[Path], members: int, count: int = 100) -> None:
        for _ in range(count):
            name = chance.randrange(IMAGES) * (members // IMAGES)
            url = f"{kind}://{name}.jpg::{chance.choice(paths)}"
            safe.fetch_image({"image": url}, options=ONE_THREAD)

    chance = random.Random(0)
    for kind, count, members in (("zip", 1, 1_000_000), ("tar", SHARDS, SHARD_MEMBERS)):
        small, large = (repeated_media.archive(folder, kind, n, IMAGES) for n in (IMAGES, members))
        with tempfile.TemporaryDirectory(dir=folder) as links:
            paths = [Path(links, f"{number}.{kind}") for number in range(count)]
            for path in paths:  # each name is listed by itself
                path.hardlink_to(large)
            process_cache.clear()
            listing = sum(wall_seconds(partial(read, kind, [path], members, 1)) for path in paths)
            kept = archives._LISTINGS.size_bytes
            seconds = cpu_seconds(
                rounds,
                small=partial(read, kind, [small], IMAGES),
                large=partial(read, kind, paths, members),
            )
        name = f"{count} x {members:,} members of a {kind}"
        yield (
            f"An image from {name}, over one from {IMAGES}",
            "at most 2",
            seconds["large"] / seconds["small"],
            f"{10 * seconds['large']:.2f} ms against {10 * seconds['small']:.2f} ms",
        )
        yield "The same, MB kept", "at most 100", kept / 1e6, f"listed in {listing:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="just the groups whose name matches this")
    arguments = parser.parse_args()
    os.environ.update(no_proxy="127.0.0.1")
    torch.set_num_threads(1)
    (folder := Path("build/bench-media/stores").absolute()).mkdir(parents=True, exist_ok=True)
    groups = {
        "ranges": range_rows(folder, arguments.rounds),
        "clients": store_rows(folder),
        "archives": archive_rows(folder, arguments.rounds),
    }
    print_rows(groups, arguments.only)


if __name__ == "__main__":
    main()

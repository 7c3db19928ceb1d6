"""Mixed good and bad loads in DataLoader workers, watching for anything that grows.

Each load is followed by some of a file that was never seen before, with a small clip cache on.

python -m tests.support.soak LOADS
"""

import logging
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from tests.support import awkward
from tests.support.server import Server, reply

CACHE_BYTES = 5_000_000
ALLOWED_GROWTH = {"MB": 30, "descriptors": 2, "threads": 1, "children": 0}


class Loads:
    def __init__(self, cases, count, folder):
        self.cases, self.count, self.folder = cases, count, folder

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        part, options = self.cases[index // 2 % len(self.cases)]  # each worker meets each case
        try:
            safe.process_vision_info(
                [{"content": [{**part, "max_pixels": 10_000}]}], options=safe.Options(**options)
            )
        except safe.MediaError:
            assert part != self.cases[0][0]
        self.load_a_new_file(index)
        me = psutil.Process()
        family = [me, *me.children(recursive=True)]
        return me.pid, {
            "MB": sum(each.memory_info().rss for each in family) >> 20,
            "descriptors": sum(each.num_fds() for each in family),
            "threads": me.num_threads(),
            "children": len(family) - 1,
        }

    def load_a_new_file(self, index):
        path = shutil.copy(self.folder / "plain.mkv", self.folder / f"new{index}.mkv")
        options = safe.Options(cache_dir=self.folder / "cache", cache_max_bytes=CACHE_BYTES)
        for start in (0, 0, 3):  # a miss, a hit, and a miss on a kept index
            part = {
                "video": path,
                "max_pixels": 10_000,
                "video_start": start,
                "video_end": start + 0.2,
            }
            safe.fetch_video(part, options=options)
        path.unlink()


def make_cases(folder, server):
    parts = [{"video": folder / name} for name in awkward.videos(folder).write_all()]
    parts += [{"image": folder / name} for name in awkward.images(folder).write_all()]
    parts += [{"video": []}, {"video": "absent.mp4"}, {"video": b"FLV\x01" + bytes(range(256))}]
    parts += [{"video": [folder / "baseline.jpg", folder / "cut_half_baseline.jpg", "absent.jpg"]}]
    served = reply(body=(folder / "plain.mp4").read_bytes())
    parts += [{"video": server.url("/good", served)}, {"image": server.url("/gone", reply(404))}]
    modes = [{"isolate": True}, {"threads": 3}]
    return [(part, {}) for part in parts] + [
        ({"video": folder / name}, mode)
        for mode in modes
        for name in ("plain.mp4", "zeroed_plain.mkv")
    ]


def main(loads):
    logging.disable(logging.WARNING)
    readings = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary, Server() as server:
        cases = make_cases(Path(temporary), server)
        for pid, reading in DataLoader(Loads(cases, loads, Path(temporary)), None, num_workers=2):
            readings[pid].append(reading)
        cached = sum(each.stat().st_size for each in Path(temporary).glob("cache/*/*"))
    print(f"cache: {cached:,} bytes")
    flat = 0 < cached <= CACHE_BYTES
    for series in readings.values():
        # The first round starts the children and warms the allocator.
        early, late = series[len(cases) : 2 * len(cases)], series[-len(cases) :]
        for name, allowed in ALLOWED_GROWTH.items():
            before, after = (max(reading[name] for reading in window) for window in (early, late))
            print(f"{name}: {before} -> {after}")
            flat &= after - before <= allowed
    return not flat


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))

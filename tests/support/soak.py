"""Mixed good and bad loads in DataLoader workers, watching for anything that grows.

python -m tests.support.soak LOADS
"""

import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from tests.support import awkward
from tests.support.server import Server, reply

ALLOWED_GROWTH = {"MB": 30, "descriptors": 2, "threads": 1, "children": 0}


class Loads:
    def __init__(self, cases, count):
        self.cases, self.count = cases, count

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
        me = psutil.Process()
        family = [me, *me.children(recursive=True)]
        return me.pid, {
            "MB": sum(each.memory_info().rss for each in family) >> 20,
            "descriptors": sum(each.num_fds() for each in family),
            "threads": me.num_threads(),
            "children": len(family) - 1,
        }


def make_cases(folder, server):
    parts = [{"video": folder / name} for name in awkward.make_videos(folder)]
    parts += [{"image": folder / name} for name in awkward.make_images(folder)]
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
        for pid, reading in DataLoader(Loads(cases, loads), None, num_workers=2):
            readings[pid].append(reading)
    flat = True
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

"""What a sample costs once the trainer's process has it: python -m benchmarks.to_trainer

It is all the CPU time of one DataLoader worker and of the main process, which reads every page of
the pixels. Run it with the default allocator, since fresh memory is much of that cost.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from benchmarks import model_inputs, workloads
from benchmarks.workloads import FPS, P720, PHOTOS, SMALL
from qwen_vl_safe._cli.bench import contenders, synthetic
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.workload import Workload, options_for

PAGE_BYTES = 4096
TURN_S = 0.6  # of CPU time, about. A process's clock ticks every 10 ms.


class Media(workloads.Media):
    def targets(self) -> list[tuple[Workload, float, bool]]:
        """Each workload, the speed-up that compact pixels should give, and whether it is cached."""
        frames = [self._base64(pixels) for pixels in islice(self._frames(P720), 0, 128, 4)]
        small = {"video": frames, "max_pixels": SMALL["max_pixels"]}
        photo = self.photo(PHOTOS[1])
        ten_seconds = islice(self._frames(P720), 10 * FPS)
        clip = self._cached("h264_720p_10s.mp4", lambda path: synthetic.encode(path, ten_seconds))
        return [
            (Workload("A 2-megapixel photo", {"image": photo}), 5, False),
            (Workload("32 small JPEG frames", small), 5.5, False),
            (Workload("10 s of 720p, from the cache", {"video": clip}), 18, True),
        ]


@dataclass
class Repeated:
    load: Callable[[], object]

    def __getitem__(self, index: int) -> object:
        return self.load()


class Contender:
    """A DataLoader whose worker lives on between turns, and is idle then."""

    def __init__(self, load: Callable[[], object], collate: Callable, batch_size: int) -> None:
        self._indices, self._batch_size = [0] * batch_size, batch_size
        self._loader = DataLoader(
            Repeated(load),
            batch_size,
            sampler=self._indices,
            collate_fn=collate,
            num_workers=1,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        others = psutil.Process().children()
        self.first = next(iter(self._loader))
        (self._worker,) = (each for each in psutil.Process().children() if each not in others)
        self.turn()
        self._indices[:] = [0] * batch_size * max(1, round(TURN_S / self.turn() / batch_size))

    def turn(self) -> float:
        """CPU seconds for one sample."""
        start = self._cpu_seconds()
        for batch in self._loader:
            pixels_in(batch).view(torch.uint8).view(-1)[::PAGE_BYTES].sum()
            del batch
        return (self._cpu_seconds() - start) / len(self._indices)

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(self._worker.cpu_times()[:2])


def pixels_in(batch) -> torch.Tensor:
    if isinstance(batch, torch.Tensor):
        return batch
    return batch.get("pixel_values", batch.get("pixel_values_videos"))


def joined(samples: list[torch.Tensor]) -> torch.Tensor:
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def by_upstream(processor, workload: Workload, reader: str | None) -> torch.Tensor:
    with contenders.upstream_on(reader, 1) as upstream:
        return model_inputs.inputs_by_upstream(processor, workload, upstream)


class Tower(torch.nn.Module):
    """Gives back the floats that a prepared model's vision tower would get."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embed = torch.nn.Identity()
        self.patch_embed.patch_size, self.patch_embed.temporal_patch_size = 16, 2

    def forward(self, pixels: torch.Tensor, grid_thw: torch.Tensor) -> torch.Tensor:
        return pixels


def expanded(processor, batch) -> torch.Tensor:
    grids = batch.get("image_grid_thw", batch.get("video_grid_thw"))
    return safe.accept_compact(Tower(), processor)(pixels_in(batch), grids)


def row(processor, workload: Workload, target: float, cache: str | None, arguments) -> list[str]:
    batch_size, options = arguments.batch_size, options_for(1, cache_dir=cache)
    messages = [{"role": "user", "content": [workload.part, {"type": "text", "text": "What?"}]}]
    ours = partial(safe.prepare_inputs, processor, messages, options=options)
    readers = ("torchcodec", "decord") if workload.is_file else (None,)
    sides = {
        reader: Contender(partial(by_upstream, processor, workload, reader), joined, batch_size)
        for reader in readers
    } | {
        name: Contender(partial(ours, compact=compact), safe.Collator(processor), batch_size)
        for name, compact in (("floats", False), ("compact", True))
    }
    right, compact = sides[readers[0]].first, sides["compact"].first
    assert torch.equal(pixels_in(sides["floats"].first), right)
    assert torch.equal(expanded(processor, compact), right)
    turns = [{name: side.turn() for name, side in sides.items()} for _ in range(arguments.rounds)]
    ms = {name: 1000 * statistics.median(turn[name] for turn in turns) for name in sides}
    upstream = min(ms[reader] for reader in readers)
    megabytes = [each.nbytes / batch_size / 1e6 for each in (right, pixels_in(compact))]
    return [
        workload.name,
        f"{upstream:,.0f} ms",
        *(f"{ms[name]:.0f} ms, {upstream / ms[name]:.1f}x" for name in ("floats", "compact")),
        f"{target:g}x, {'met' if upstream / ms['compact'] >= target else 'NOT met'}",
        "{:.0f} MB, {:.1f} MB".format(*megabytes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--footage", type=Path, help="make the media from this video")
    parser.add_argument("--photos", type=Path, help="take the photo from this folder")
    parser.add_argument("--only", default="", help="just the rows whose name contains this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=1)
    arguments, _ = parser.parse_known_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    targets = Media(Path("build/bench-media"), arguments.footage, arguments.photos).targets()
    processor = workloads.make_processor()
    with tempfile.TemporaryDirectory(dir="build") as cache:
        rows = [
            row(processor, workload, target, cache if is_cached else None, arguments)
            for workload, target, is_cached in targets
            if arguments.only in workload.name
        ]
    heads = ("To the trainer's process", "Upstream", "Floats", "Compact", "Target", "Bytes")
    print(*table(heads, rows), sep="\n")


if __name__ == "__main__":
    main()

"""What is measured, and what measuring gives."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwen_vl_safe._records.parts import kind_named_by
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.kinds import KINDS, Kind
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe.errors import RequestError, safe_line
from qwen_vl_safe.options import Options

INPUTS = "inputs: "  # before a contender's name, if it goes all the way to the model's inputs


@dataclass(frozen=True)
class Workload:
    name: str
    part: dict[str, Any]
    patch_size: int = 16

    @property
    def kind(self) -> Kind:
        return "video" if "video" in self.part else "image"

    @property
    def is_file(self) -> bool:
        return isinstance(self.part.get("video"), str)


def workload_at(path: Path, settings: dict[str, Any], patch_size: int) -> Workload:
    """``settings`` are keys of a part. Those that sample are for video files alone."""
    path = path.absolute()
    name, source = safe_line(path.name), str(path)
    budgets = {key: value for key, value in settings.items() if key in KINDS["image"].budget_keys}
    frames = frames_in_folder(source, Options())
    if frames is not None:  # as a list, since that is how upstream takes them
        if settings != budgets:
            raise RequestError(
                f"every frame of {name} is timed, since qwen_vl_utils cannot sample a folder; "
                f"leave out --{min(settings.keys() - budgets).replace('_', '-')}"
            )
        return Workload(name, {"video": frames, **budgets}, patch_size)
    if kind_named_by(path.name) == "image":
        return Workload(name, {"image": source, **budgets}, patch_size)
    return Workload(name, {"video": source, **settings}, patch_size)


@dataclass(frozen=True)
class FrameChoice:
    """The frames and size that the default mode loads. The peers and the floor are given them."""

    indices: list[int]
    source_size: Size
    size: Size
    sample_fps: float


@dataclass
class Measurement:
    """One contender on one workload. With a ``problem`` it has no times."""

    contender: str
    problem: str | None = None
    variant: str = ""
    cpu_s: list[float] = field(default_factory=list)
    wall_s: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    output_bytes: int = 0
    mean_error: float | None = None  # from the reference, in levels of 255
    max_error: float | None = None
    cold_cpu_s: float | None = None  # of one call that had to fault its memory in

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_s)

    @property
    def wall(self) -> float:
        return statistics.median(self.wall_s)


@dataclass
class Result:
    workload: str
    threads: int
    shape: list[int]
    entries: list[Measurement]
    stages_s: dict[str, dict[str, float]]  # for our exact and fast modes
    warm: bool = False  # the times include no page faults

    def timed(self, prefix: str = "") -> list[Measurement]:
        return [each for each in self.entries if each.cpu_s and each.contender.startswith(prefix)]

    def entry(self, contender: str) -> Measurement | None:
        return next((each for each in self.timed() if each.contender == contender), None)

    def fastest(self, prefix: str) -> Measurement | None:
        return min(self.timed(prefix), key=lambda each: each.cpu, default=None)

    def baseline(self, contender: str) -> Measurement | None:
        """Upstream with its faster reader, doing as much as this contender does."""
        return self.fastest(INPUTS * contender.startswith(INPUTS) + "upstream")

    def speed_up(self, contender: str, over: str | None = None) -> float | None:
        """The gain in CPU time over the baseline, or over the fastest of the family ``over``."""
        entry = self.entry(contender)
        base = self.baseline(contender) if over is None else self.fastest(over)
        return base.cpu / max(entry.cpu, 1e-9) if entry and base else None


def options_for(threads: int, **settings: Any) -> Options:
    """Options with every field that matters set, so that the environment cannot change a run."""
    defaults: dict[str, Any] = {"resize": "exact", "dtype": "float32", "frame_tolerance_s": 0.0}
    defaults.update(backends="pyav", isolate=False, on_unreadable="raise", kernels=True)
    defaults.update(cache_dir=None, appearance="stored", sample_by="index", frame_list_sizes="pypi")
    defaults.update(reuse_bytes=0, exif_orientation=False)  # upstream does not turn a photo
    return Options(threads=threads, **(defaults | settings))

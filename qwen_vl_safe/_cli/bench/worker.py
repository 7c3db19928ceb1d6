"""The process in which contenders run, so that one that hangs or crashes costs only its own row.

It times them, watches their peak memory, and holds their frames against the right answer.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch

from qwen_vl_safe._cli.bench import contenders, stages
from qwen_vl_safe._cli.bench.workload import Measurement, Workload
from qwen_vl_safe._kernels.reference import interpolate
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Parent, child_pids
from qwen_vl_safe._video.pyav.convert import Converter
from qwen_vl_safe.errors import MediaTimeoutError, cause_of, is_machine_fault, summary_of

_WRONG_FRAME_ERROR = 1.0  # a frame's mean difference, of 255; 8-bit resizing stays under half that
_LEAST_SAMPLE_S = 0.15  # a shorter call is repeated
_FOREVER = Deadline(float("inf"))
_PROC = Path("/proc")


_SELF = Path("/proc/self")
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # mallopt's parameters
_NEVER = -1


def serve(parent: Parent) -> None:
    logging.disable(logging.WARNING)
    use_one_heap()
    bench: Bench
    for (command, *arguments), _ in parent.requests():
        try:
            if command == "start":
                kind, workload, threads = arguments
                bench = kind(workload, threads)
                parent.send(None)
            else:
                parent.send(getattr(bench, command)(*arguments))
        except Exception as error:  # contenders are other people's code; the table shows the error
            parent.send(RuntimeError(_reason(error)))


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return summary_of(error) if cause_of(error) == str(error) else cause_of(error)


class Reference(NamedTuple):
    """The right output."""

    parts: list[torch.Tensor]  # one for each moment, since a single wrong frame must show
    shape: tuple[int, ...]
    levels: float = 1.0  # what a difference of one is, in levels of 255


class Bench:
    """A subclass may add contenders, through ``calls`` and ``reference``."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self.workload, self.threads = workload, threads
        torch.set_num_threads(threads)
        if hasattr(os, "sched_setaffinity"):  # some contenders have no setting for their threads
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(os.getppid()))[:threads])
        self.plan = contenders.plan_of(workload, threads)
        self._expected: dict[int, torch.Tensor] = {}

    def calls(self, name: str) -> dict[str, contenders.Call]:
        return contenders.variants(name, self.workload, self.plan, self.threads)

    def shape(self) -> list[int]:
        return [len(self.plan.indices), 3, *self.plan.size]

    def qualify(self, name: str) -> Measurement:
        """Warm a contender up, check its frames and pick its best variant."""
        entry, best_s = Measurement(name, "no variant finished"), float("inf")
        for variant, call in self.calls(name).items():
            start = time.monotonic()
            try:
                output = call(Deadline(best_s))
            except MediaTimeoutError:
                if best_s == float("inf"):
                    raise
                continue
            took_s, judged = (
                time.monotonic() - start,
                self._judge(Measurement(name, None, variant), output),
            )
            if took_s < best_s:
                entry, best_s = judged, took_s if judged.problem is None else best_s
        return entry

    def cold_call(self, name: str, variant: str) -> tuple[int | None, float]:
        """How far resident memory rises, and the CPU seconds with their page faults."""
        call = self.calls(name)[variant]
        process_cache.clear()
        with watching_peak() as peak:
            start = cpu_seconds()
            call(_FOREVER)
            cpu_s = cpu_seconds() - start
        return peak.rise_bytes, cpu_s

    def keep_warm(self, expected_bytes: int) -> bool:
        keep_memory_warm(expected_bytes)
        return can_keep_warm()

    def time(self, name: str, variant: str) -> tuple[float, float]:
        """CPU and wall seconds for one call."""
        call, calls = self.calls(name)[variant], 0
        gc.collect()
        cpu, wall = cpu_seconds(), time.perf_counter()
        while not calls or time.perf_counter() - wall < _LEAST_SAMPLE_S:
            process_cache.clear()  # every call meets the file for the first time
            call(_FOREVER)
            calls += 1
        return (cpu_seconds() - cpu) / calls, (time.perf_counter() - wall) / calls

    def stages(self) -> dict[str, dict[str, float]]:
        return {
            mode: stages.stage_seconds(self.workload, self.plan.indices, self.plan.size, mode)
            for mode in ("exact", "fast")
        }

    def _judge(self, entry: Measurement, output: contenders.Output) -> Measurement:
        if output[0] is None:
            return entry
        frames = as_frames(output[0])
        entry.output_bytes = frames.nelement() * frames.element_size()
        moved = output[1] if entry.contender == contenders.TOLERANT else None
        expected, shape, levels = self.reference(entry.contender, moved or self.plan.indices)
        if frames.shape != shape:
            entry.problem = f"wrong shape {list(frames.shape)}"
            return entry
        found = differences(frames.reshape(len(expected), *expected[0].shape), expected)
        entry.mean_error, worst_frame, entry.max_error = (levels * each for each in found)
        if worst_frame > _WRONG_FRAME_ERROR:
            # For an image the reference is upstream, which is not always right.
            finding = "wrong frames" if self.workload.is_file else "other pixels than upstream's"
            entry.problem = f"{finding} (one frame is off by {worst_frame:.1f} on average)"
        return entry

    def reference(self, name: str, indices: list[int]) -> Reference:
        if not self._expected:
            self._expected = self._right_frames()
        frames = list(self._expected.values())
        if self.workload.is_file:
            frames = [self._expected[index] for index in indices]
        return Reference(frames, (len(frames), *frames[0].shape))

    def _right_frames(self) -> dict[int, torch.Tensor]:
        if self.workload.is_file:
            moved = self.calls(contenders.TOLERANT)[""](_FOREVER)[1] or []
            wanted = {*self.plan.indices, *moved}
            return front_to_back(self.workload.part["video"], wanted, self.plan.size)
        try:
            output, _ = contenders.load_upstream(self.workload, None, self.threads)
        except Exception as error:  # it is missing, or cannot load this; its own row says so
            if is_machine_fault(error):
                raise
            output, _ = contenders.load_ours(self.workload, self.threads, kernels=False)
        return dict(enumerate(as_frames(output).byte()))


def cpu_seconds() -> float:
    """The CPU time of this process and, on Linux, of the children in which some backends run."""
    ticks = 0
    for pid in child_pids():
        if (stat := _PROC / str(pid) / "stat").exists():
            user, system = stat.read_text().rpartition(")")[2].split()[11:13]
            ticks += int(user) + int(system)
    ended = os.times()
    children = ticks / os.sysconf("SC_CLK_TCK") + ended.children_user + ended.children_system
    return time.process_time() + children


# Peak memory, and keeping memory warm. Only for a process that exists to measure.
#
# What a fresh page costs varies many times over between machines, and from minute to minute on a
# virtual one. So times are taken with memory that the process already holds.


def can_keep_warm() -> bool:
    return platform.libc_ver()[0] == "glibc"


def use_one_heap() -> None:
    """Call before any thread starts: a thread's own heap is handed back whatever the settings."""
    if can_keep_warm():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def keep_memory_warm(expected_bytes: int) -> None:
    """From now on freed memory stays in the process, which starts with this much to spare."""
    if can_keep_warm():
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)
        np.ones(expected_bytes, np.uint8)


@dataclass
class Peak:
    rise_bytes: int | None = None  # None except on Linux


@contextmanager
def watching_peak() -> Iterator[Peak]:
    """Measures how far resident memory rises in the block. Free memory is handed back first."""
    peak = Peak()
    if not os.access(_SELF / "clear_refs", os.W_OK):
        yield peak
        return
    gc.collect()
    if can_keep_warm():
        ctypes.CDLL(None).malloc_trim(0)
    (_SELF / "clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    yield peak
    peak.rise_bytes = _status_bytes("VmHWM") - before


def _status_bytes(key: str) -> int:
    lines = (_SELF / "status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])


def front_to_back(path: str, indices: set[int], size: Size) -> dict[int, torch.Tensor]:
    """Decode every frame, count, and resize the wanted ones in float."""
    found, converter = {}, Converter()
    with av.open(path) as container:
        stream: Any = container.streams.best("video")
        for index, frame in enumerate(container.decode(stream)):
            if index in indices:
                pixels = torch.from_numpy(converter.pixels(frame).copy()).permute(2, 0, 1)
                resized = interpolate(pixels[None].float(), size)
                found[index] = resized[0].clamp(0, 255).round().byte()
            if len(found) == len(indices):
                break
    return found


def as_frames(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    return torch.from_numpy(np.array(output)).permute(2, 0, 1)[None]


def differences(frames: torch.Tensor, expected: list[torch.Tensor]) -> tuple[float, float, float]:
    """The mean difference, the worst frame's mean, and the worst value's."""
    means, worst = [], 0.0
    for frame, right in zip(frames, expected, strict=True):
        difference = (frame.float() - right).abs_()
        means.append(float(difference.mean()))
        worst = max(worst, float(difference.max()))
    return sum(means) / len(means), max(means), worst

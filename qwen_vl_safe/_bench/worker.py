"""The process in which contenders run, so that one that hangs or crashes costs only its own row."""

from __future__ import annotations

import gc
import logging
import math
import os
import time
from pathlib import Path

import torch

from qwen_vl_safe._bench import contenders, memory, model_inputs, reference, stages
from qwen_vl_safe._bench.workload import INPUTS, Entry, Workload
from qwen_vl_safe._runtime import kept
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Parent, child_pids
from qwen_vl_safe.errors import MediaTimeoutError, cause_of, summary_of

_WRONG_FRAME_ERROR = 1.0  # a frame's mean difference, of 255; 8-bit resizing stays under half that
_LEAST_SAMPLE_S = 0.15  # a shorter call is repeated
_FOREVER = Deadline(float("inf"))
_PROC = Path("/proc")


def serve(parent: Parent) -> None:
    logging.disable(logging.WARNING)
    memory.use_one_heap()
    bench: _Bench
    for (command, *arguments), _ in parent.requests():
        try:
            if command == "start":
                bench = _Bench(*arguments)
                parent.send(None)
            else:
                parent.send(getattr(bench, command)(*arguments))
        except Exception as error:  # contenders are other people's code; the table shows the error
            parent.send(RuntimeError(_reason(error)))


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return summary_of(error) if cause_of(error) == str(error) else cause_of(error)


class _Bench:
    def __init__(self, workload: Workload, threads: int) -> None:
        self.workload, self.threads = workload, threads
        torch.set_num_threads(threads)
        if hasattr(os, "sched_setaffinity"):  # some contenders have no setting for their threads
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(os.getppid()))[:threads])
        self.plan = contenders.plan_of(workload, threads)
        self._expected: dict[int, torch.Tensor] = {}

    def _calls(self, name: str) -> dict[str, contenders.Call]:
        return contenders.variants(name, self.workload, self.plan, self.threads)

    def shape(self) -> list[int]:
        return [len(self.plan.indices), 3, *self.plan.size]

    def qualify(self, name: str) -> Entry:
        """Warm a contender up, check its frames and pick its best variant."""
        entry, best_s = Entry(name, "no variant finished"), float("inf")
        for variant, call in self._calls(name).items():
            start = time.monotonic()
            try:
                output = call(Deadline(best_s))
            except MediaTimeoutError:
                if best_s == float("inf"):
                    raise
                continue
            took_s, judged = (
                time.monotonic() - start,
                self._judge(Entry(name, None, variant), output),
            )
            if took_s < best_s:
                entry, best_s = judged, took_s if judged.problem is None else best_s
        return entry

    def cold_call(self, name: str, variant: str) -> tuple[int | None, float]:
        """How far resident memory rises, and the CPU seconds with their page faults."""
        call = self._calls(name)[variant]
        kept.clear()
        with memory.watching_peak() as peak:
            start = _cpu_seconds()
            call(_FOREVER)
            cpu_s = _cpu_seconds() - start
        return peak.rise_bytes, cpu_s

    def keep_warm(self, expected_bytes: int) -> bool:
        memory.keep_warm(expected_bytes)
        return memory.can_keep_warm()

    def time(self, name: str, variant: str) -> tuple[float, float]:
        """CPU and wall seconds for one call."""
        call, calls = self._calls(name)[variant], 0
        gc.collect()
        cpu, wall = _cpu_seconds(), time.perf_counter()
        while not calls or time.perf_counter() - wall < _LEAST_SAMPLE_S:
            kept.clear()  # every call meets the file for the first time
            call(_FOREVER)
            calls += 1
        return (_cpu_seconds() - cpu) / calls, (time.perf_counter() - wall) / calls

    def stages(self) -> dict[str, dict[str, float]]:
        return {
            mode: stages.stage_seconds(self.workload, self.plan.indices, self.plan.size, mode)
            for mode in ("exact", "fast")
        }

    def _judge(self, entry: Entry, output: contenders.Output) -> Entry:
        if output[0] is None:
            return entry
        frames = reference.as_frames(output[0])
        entry.output_bytes = frames.nelement() * frames.element_size()
        moved = output[1] if entry.contender == contenders.TOLERANT else None
        expected, levels = self._reference(moved or self.plan.indices), 1.0
        shape = (len(expected), *expected[0].shape)
        if entry.contender.startswith(INPUTS):
            processor = contenders.processor_from(self.workload.make_processor)
            values = model_inputs.expected(processor, self.workload, expected)
            shape, levels = values.shape, model_inputs.levels_per_unit(processor, self.workload)
            steps = math.ceil(len(expected) / processor.image_processor.temporal_patch_size)
            expected = list(values.chunk(steps))
        if frames.shape != shape:
            entry.problem = f"wrong shape {list(frames.shape)}"
            return entry
        found = reference.differences(frames.reshape(len(expected), *expected[0].shape), expected)
        entry.mean_error, worst_frame, entry.max_error = (levels * each for each in found)
        if worst_frame > _WRONG_FRAME_ERROR:
            entry.problem = f"wrong frames (one is off by {worst_frame:.1f} on average)"
        return entry

    def _reference(self, indices: list[int]) -> list[torch.Tensor]:
        if not self._expected:
            self._expected = self._right_frames()
        if self.workload.is_file:
            return [self._expected[index] for index in indices]
        return list(self._expected.values())

    def _right_frames(self) -> dict[int, torch.Tensor]:
        if self.workload.is_file:
            moved = self._calls(contenders.TOLERANT)[""](_FOREVER)[1] or []
            wanted = {*self.plan.indices, *moved}
            return reference.front_to_back(self.workload.part["video"], wanted, self.plan.size)
        try:
            output, _ = contenders.load_upstream(self.workload, None, self.threads)
        except ImportError:
            output, _ = contenders.load_ours(self.workload, self.threads, kernels=False)
        return dict(enumerate(reference.as_frames(output).byte()))


def _cpu_seconds() -> float:
    """Ours and, on Linux, that of the children in which some backends run."""
    ticks = 0
    for pid in child_pids():
        if (stat := _PROC / str(pid) / "stat").exists():
            user, system = stat.read_text().rpartition(")")[2].split()[11:13]
            ticks += int(user) + int(system)
    ended = os.times()
    children = ticks / os.sysconf("SC_CLK_TCK") + ended.children_user + ended.children_system
    return time.process_time() + children

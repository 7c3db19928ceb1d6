"""The scan: records in batches, through workers, into findings, a report and a clean copy."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from qwen_vl_safe import vision_process
from qwen_vl_safe._engine.foreign import Replacements
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe.check import runners
from qwen_vl_safe.check.batches import check_batch
from qwen_vl_safe.check.datasets import open_dataset
from qwen_vl_safe.check.findings import UNREAD_REST, Depth, Finding, Record, Totals
from qwen_vl_safe.check.lerobot import LeRobotFolder
from qwen_vl_safe.check.machine import stopping_on_faults
from qwen_vl_safe.check.report import Report
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options

PathLike = str | os.PathLike[str]

_BATCH_RECORDS = {"quick": 64, "load": 4, "full": 1}
_SPEED_ONLY_OPTIONS = ("kernels", "cache_dir", "cache_max_bytes")  # no finding depends on them


def check_dataset(
    path: PathLike,
    *,
    root: PathLike | None = None,
    options: Options | None = None,
    depth: Depth = "load",
    image_patch_size: int = 14,
    report: PathLike | None = None,
    write_clean: PathLike | None = None,
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
    ray: bool | str = False,
) -> Iterator[Finding]:
    """The problems of a dataset, in the order of its records.

    ``report`` and ``write_clean`` are complete once the iterator is exhausted. An unfinished
    ``report`` of the same run is resumed, and its findings come first.
    """
    scan = Scan(path, root, options, depth, image_patch_size, report, write_clean, shard)
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise RequestError(f"workers must be 1 or more, not {workers!r}")
    return scan.findings(workers, ray)


class Scan:
    def __init__(
        self,
        path: PathLike,
        root: PathLike | None,
        options: Options | None,
        depth: Depth,
        image_patch_size: int,
        report: PathLike | None,
        write_clean: PathLike | None,
        shard: tuple[int, int],
    ) -> None:
        if depth not in get_args(Depth):
            raise RequestError(f"depth must be one of {get_args(Depth)}, not {depth!r}")
        if len(shard) != 2 or not 0 <= shard[0] < shard[1]:
            raise RequestError(f"a shard is I/N with I from 0 to N - 1, not {shard!r}")
        self._path, self._depth, self._shard = Path(path), depth, shard
        self._root, self._report, self._clean = (
            None if each is None else Path(each).absolute() for each in (root, report, write_clean)
        )
        loader = vision_process._loader(image_patch_size, options)
        # Replaced functions cannot follow into another process; the constants do.
        rules = replace(loader.rules, smart_resize=None, smart_nframes=None)
        self._loader = replace(loader, rules=rules, replaced=Replacements())
        self._dataset = open_dataset(self._path, self._root)
        self._check_outputs()
        self.totals = Totals()
        self.flaws: list[Finding] = []

    def _check_outputs(self) -> None:
        named = [path for path in (self._path, self._report, self._clean) if path is not None]
        for number, output in enumerate(named[1:], 1):
            if output.is_dir():
                raise RequestError(f"{output} is a folder; name a file to write")
            for other in named[:number]:
                linked = output.exists() and other.exists() and output.samefile(other)
                if linked or output.resolve() == other.resolve():
                    raise RequestError(f"{output} would overwrite {other}; name another file")
        if self._clean is None:
            return
        if (
            self._path.is_dir()
            and self._clean.exists()
            and self._clean.resolve().is_relative_to(self._path.resolve())
        ):
            raise RequestError(f"{self._clean} would overwrite a file of the dataset")
        if isinstance(self._dataset, LeRobotFolder) and self._shard[1] > 1:
            raise RequestError(
                "an episode spans shards, so a LeRobot list is written unsharded only"
            )
        if not os.access(self._clean.parent, os.W_OK):
            raise RequestError(f"cannot write {self._clean}: its folder is missing or read-only")

    def record_count(self) -> int:
        return len(range(self._shard[0], self._dataset.count(), self._shard[1]))

    def findings(
        self,
        workers: int | None,
        ray: bool | str,
        on_progress: Callable[[Totals], object] | None = None,
    ) -> Iterator[Finding]:
        errors: list[Finding] = []
        with stopping_on_faults("reading the dataset or writing the report"):
            for finding in self._run(workers, ray, on_progress):
                if self._clean is not None and finding.severity == "error":
                    errors.append(replace(finding, source=None, detail=""))
                yield finding
        self.flaws = self._dataset.flaws
        yield from self.flaws
        if self._clean is not None and all(flaw.kind != UNREAD_REST for flaw in self.flaws):
            with stopping_on_faults(f"writing {self._clean}"):
                self._write_clean(self._clean, errors)

    def _run(
        self, workers: int | None, ray: bool | str, on_progress: Callable[[Totals], object] | None
    ) -> Iterator[Finding]:
        with ExitStack() as stack:
            report = None
            if self._report is not None:
                report = stack.enter_context(closing(Report(self._report, self._header())))
                self.totals.add(report.resumed)
                yield from report.earlier_findings()
            check = partial(check_batch, loader=self._loader, depth=self._depth)
            batches = self._batches(already_done=self.totals.records)
            if ray:
                results = runners.run_on_ray(check, batches, ray if isinstance(ray, str) else None)
            else:
                results = runners.run_locally(check, batches, workers or usable_cores())
            for findings, totals in stack.enter_context(closing(results)):
                self.totals.add(totals)
                if report is not None:
                    report.add(findings, totals)
                if on_progress is not None:
                    on_progress(self.totals)
                yield from findings
            if report is not None:
                report.finish(self._dataset.flaws)

    def _in_shard(self, number: int) -> bool:
        return number % self._shard[1] == self._shard[0]

    def _batches(self, already_done: int) -> Iterator[list[Record]]:
        first = already_done * self._shard[1]
        records = self._dataset.records(lambda number: number >= first and self._in_shard(number))
        while batch := list(islice(records, _BATCH_RECORDS[self._depth])):
            yield batch

    def _header(self) -> dict[str, Any]:
        """All that the findings depend on. A run resumes only if it is unchanged."""
        status = self._path.stat()
        header = {
            "dataset": str(self._path.resolve()),
            # A folder's own time changes when the report is written into it.
            "state": [self._dataset.count()]
            if self._path.is_dir()
            else [status.st_size, status.st_mtime_ns],
            "root": self._root and str(self._root),
            "depth": self._depth,
            "shard": self._shard,
            "factor": self._loader.factor,
            "options": {
                name: value
                for name, value in asdict(self._loader.options).items()
                if name not in _SPEED_ONLY_OPTIONS
            },
            "constants": asdict(self._loader.rules),
        }
        as_read_back: dict[str, Any] = json.loads(json.dumps(header))
        return as_read_back

    def _write_clean(self, target: Path, errors: list[Finding]) -> None:
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
        try:
            with draft.open("wb") as out:
                self._dataset.write_clean(out, errors, self._in_shard, target.suffix == ".gz")
                out.flush()
                os.fsync(out.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

"""One run of the check: records go through workers, into findings, a report and a clean copy."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from qwen_vl_safe._check import outputs
from qwen_vl_safe._check.batches import Results, check_batch, run_locally, run_on_ray
from qwen_vl_safe._check.datasets import Dataset, Table, open_dataset
from qwen_vl_safe._check.outputs import stopping_on_faults
from qwen_vl_safe._check.report import Report
from qwen_vl_safe._check.settings import CheckSettings, PathLike, settings_for, trainer_and_inputs
from qwen_vl_safe._datasets.findings import (
    UNREAD_REST,
    BatchResult,
    CleanSelection,
    Depth,
    Finding,
    Outcome,
    RecordId,
    Totals,
)
from qwen_vl_safe._datasets.lengths_file import length_line
from qwen_vl_safe._datasets.lerobot import LeRobotFolder
from qwen_vl_safe._datasets.tasks import Workload
from qwen_vl_safe._pickling import public
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import BACKEND_NAMES, Options

Wanted = Callable[[str | None, int, int], bool]  # asked of an input's name and offset, and a record

_BATCH_RECORDS = {"quick": 64, "load": 4, "full": 1}
_SPEED_ONLY_OPTIONS = ("kernels", "cache_dir", "cache_max_bytes")  # no finding depends on them
# What a report's header holds for an option that is None. Older reports lack the last two.
_UNSET_AS = {"backends": BACKEND_NAMES, "exif_orientation": True}
_OMITTED_IF_UNSET = ("appearance", "sample_by")


@public
def check_dataset(
    path: PathLike | Sequence[PathLike],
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
    host: str | None = None,
    processor: PathLike | None = None,
    max_tokens: int | None = None,
    lengths: PathLike | None = None,
    write_repaired: PathLike | None = None,
    **part_defaults: Any,
) -> Iterator[Finding]:
    """Check a dataset, and yield its problems: first the records' in order, then the file's.

    Records that met a passing fault, such as a busy server, are tried again after the others.
    The files that it writes are complete once the iterator is exhausted.

    Args:
        path: A table, a LeRobot folder or a folder of media; or a list of them. A training
            YAML among them gives the ``host``'s budgets, and alone it stands for its datasets.
        root: The folder that relative media paths start from.
        options: How to load. None takes them from the environment.
        depth: "quick" reads headers, "load" what training reads, and "full" every frame.
        image_patch_size: Without a processor: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        report: A file for the findings. An unfinished one of the same run is resumed.
        write_clean: A file for the usable records; with several inputs, a folder.
        shard: ``(I, N)`` takes every Nth record from I.
        workers: How many processes to use. None takes the usable cores.
        ray: True or an address, to run on Ray.
        host: Judge as "swift", "llamafactory", "verl", "transformers", "qwen-vl-finetune", "ovis"
            or "lerobot" does.
        processor: The folder of a saved processor, with which each record is rendered and counted.
        max_tokens: A longer record is an error. It needs ``processor``.
        lengths: A file for each record's count of tokens. It needs ``processor``.
        write_repaired: A folder for intact copies of damaged media, which the clean copy names.
        **part_defaults: As for ``prepare_inputs``: ``max_pixels``, ``fps`` and the like.

    Raises:
        RequestError: An argument is wrong, or an input is in no known layout.
        BackendUnavailableError: A library that the check needs is not installed.
        VisionError: Memory, disk or descriptors ran out, or an input changed during the check.
            This one is an ``OSError`` too.
    """
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise RequestError(f"workers must be 1 or more, not {workers!r}")
    given = [path] if isinstance(path, (str, os.PathLike)) else list(path)
    trainer, paths = trainer_and_inputs(host, given)
    settings = settings_for(
        options,
        depth,
        image_patch_size,
        trainer,
        processor,
        max_tokens,
        write_repaired,
        part_defaults,
    )
    return CheckRun(paths, settings, root, report, write_clean, lengths, shard).findings(
        workers, ray
    )


class CheckRun:
    """One check of one or more inputs.

    Findings number the records within each input. Shards and resuming number them across all
    inputs.
    """

    def __init__(
        self,
        paths: Sequence[PathLike],
        settings: CheckSettings,
        root: PathLike | None,
        report: PathLike | None,
        write_clean: PathLike | None,
        lengths: PathLike | None,
        shard: tuple[int, int],
    ) -> None:
        if len(shard) != 2 or not 0 <= shard[0] < shard[1]:
            raise RequestError(f"a shard is I/N with I from 0 to N - 1, not {shard!r}")
        if lengths is not None and settings.processor is None:
            raise RequestError("lengths come from a processor; name its folder with --processor")
        self._paths, self._settings, self._shard = [Path(path) for path in paths], settings, shard
        if not paths or len({path.resolve() for path in self._paths}) < len(paths):
            raise RequestError("name one input or more, and each only once")
        self._root, self._report, clean, self._lengths = (
            None if each is None else Path(each).absolute()
            for each in (root, report, write_clean, lengths)
        )
        self._watched = [outputs.WatchedFile(path) for path in self._paths if os.path.isfile(path)]
        self._datasets: Mapping[str | None, Dataset] = {
            str(path) if len(paths) > 1 else None: open_dataset(path, self._root, settings)
            for path in self._paths
        }
        self._offsets = [0]
        for dataset in list(self._datasets.values())[:-1]:
            self._offsets.append(self._offsets[-1] + dataset.count())
        self._clean = outputs.clean_targets(self._paths, clean)
        self._check_outputs()
        self.totals = Totals()
        self.flaws: list[Finding] = []
        self.clean_copies: list[Path] = []  # those that were written

    def _check_outputs(self) -> None:
        replaced = [*self._clean, self._lengths] if self._lengths else self._clean
        outputs.refuse_clashes(self._paths, self._report, replaced)
        is_robot = any(isinstance(each, LeRobotFolder) for each in self._datasets.values())
        if is_robot and self._clean and self._shard[1] > 1:
            raise RequestError(
                "--write-clean cannot go with --shard for a LeRobot dataset, since an episode's "
                "files may fall into several shards"
            )
        if self._settings.repaired is not None:
            folder = Path(self._settings.repaired).resolve()
            if any(folder.is_relative_to(path.resolve()) for path in self._paths):
                raise RequestError(f"{folder} is inside the dataset; name a folder outside it")
            outputs.make_folder(folder)

    def record_count(self) -> int:
        total = self._offsets[-1] + list(self._datasets.values())[-1].count()
        return len(range(self._shard[0], total, self._shard[1]))

    def findings(
        self,
        workers: int | None,
        ray: bool | str,
        on_progress: Callable[[Totals], object] | None = None,
    ) -> Iterator[Finding]:
        selections = defaultdict[str | None, CleanSelection](CleanSelection)
        with stopping_on_faults("reading or writing its own files"), ExitStack() as stack:
            spool = self._lengths and stack.enter_context(
                closing(outputs.OutcomeSpool(self._lengths.parent, list(self._datasets)))
            )
            for result in stack.enter_context(closing(self._results(workers, ray))):
                self.totals.add(result.totals)
                for outcome in result.outcomes:
                    if spool:
                        spool.add(outcome)
                    if outcome.copies:
                        selections[outcome.dataset].copies[outcome.record] = outcome.copies
                for finding in result.findings if self._clean else ():
                    selections[finding.dataset].note(finding)
                if on_progress is not None:
                    on_progress(self.totals)
                yield from result.findings
            yield from self.flaws
            unread = {flaw.dataset for flaw in self.flaws if flaw.kind == UNREAD_REST}
            if spool and self._lengths and not unread:
                self._write_lengths(self._lengths, spool.in_order())
        for name, offset, target in zip(self._datasets, self._offsets, self._clean, strict=False):
            if name not in unread:
                selections[name].in_shard = partial(self._is_due, 0, offset)
                with self._writing(target) as file:
                    self._datasets[name].write_clean(file, selections[name], target.name)
                self.clean_copies.append(target)

    @contextmanager
    def _writing(self, target: Path) -> Iterator[IO[bytes]]:
        with (
            stopping_on_faults(f"writing {target}"),
            closing(outputs.Draft(target.parent)) as draft,
        ):
            with self._reading_inputs():
                yield draft.file
            draft.commit(target)

    @contextmanager
    def _reading_inputs(self) -> Iterator[None]:
        """Blames any error in the block on an input that has changed, if one has."""
        try:
            yield
        finally:
            for each in self._watched:
                each.require_unchanged()

    def _write_lengths(self, target: Path, outcomes: Iterator[Outcome]) -> None:
        with self._writing(target) as file:
            for table, offset in zip(self._datasets.values(), self._offsets, strict=True):
                assert isinstance(table, Table)  # nothing else is opened with a processor
                values = table.values(partial(self._is_due, 0, offset))
                for value, outcome in zip(values, outcomes, strict=False):
                    file.write(length_line(outcome, value))

    def _results(self, workers: int | None, ray: bool | str) -> Results:
        with ExitStack() as stack:
            report, resumed, postponed = None, Totals(), list[RecordId]()
            if self._report is not None:
                inputs = dict(zip(self._paths, self._datasets.values(), strict=True))
                header = _report_header(inputs, self._root, self._shard, self._settings)
                report = stack.enter_context(closing(Report(self._report, header)))
                resumed, postponed = report.resumed, report.postponed
                yield BatchResult([], resumed, [])
                yield from report.earlier_results()

            def check(wanted: Wanted, is_retry: bool) -> Iterator[BatchResult]:
                with closing(self._check(wanted, is_retry, workers, ray)) as results:
                    for result in results:
                        postponed.extend(result.postponed)
                        if report is not None:
                            report.add(result)
                        yield result

            tried = resumed.records + len(postponed) - resumed.retried
            yield from check(lambda _, offset, number: self._is_due(tried, offset, number), False)
            for name, dataset in self._datasets.items():
                self.flaws += [replace(flaw, dataset=name) for flaw in dataset.flaws]
            if left := set(postponed[resumed.retried :]):
                yield from check(lambda name, _, number: (name, number) in left, True)
            if report is not None:
                report.finish(self.flaws)

    def _check(
        self, wanted: Wanted, is_retry: bool, workers: int | None, ray: bool | str
    ) -> Results:
        check = partial(check_batch, settings=self._settings, is_retry=is_retry)
        if ray:
            return run_on_ray(check, self._batches(wanted), ray if isinstance(ray, str) else None)
        return run_locally(check, self._batches(wanted), workers or usable_cores())

    def _is_due(self, already_done: int, offset: int, number: int) -> bool:
        turn, shard = divmod(offset + number, self._shard[1])
        return shard == self._shard[0] and turn >= already_done

    def _batches(self, wanted: Wanted) -> Iterator[list[Workload]]:
        for (name, dataset), offset in zip(self._datasets.items(), self._offsets, strict=True):
            records = dataset.records(partial(wanted, name, offset))
            while True:
                with self._reading_inputs():
                    batch = list(islice(records, _BATCH_RECORDS[self._settings.depth]))
                if not batch:
                    break
                yield batch if name is None else [replace(each, dataset=name) for each in batch]


def _report_header(
    inputs: Mapping[Path, Dataset],
    root: Path | None,
    shard: tuple[int, int],
    settings: CheckSettings,
) -> dict[str, Any]:
    """The settings that identify a run.

    An unused one is None, which matches a report that lacks it.
    """
    names = [str(path.resolve()) for path in inputs]
    trainer = settings.trainer
    header = {
        "dataset": names[0] if len(names) == 1 else names,
        "names": list(map(str, inputs)) if len(names) > 1 else None,
        "state": [each for dataset in inputs.values() for each in dataset.state()],
        "fingerprints": [dataset.fingerprint() for dataset in inputs.values()],
        "root": root and str(root),
        "depth": settings.depth,
        "shard": shard,
        "factor": settings.loader.factor,
        "options": {
            name: _UNSET_AS.get(name) if value is None else value
            for name, value in asdict(settings.loader.options).items()
            if name not in _SPEED_ONLY_OPTIONS and not (name in _OMITTED_IF_UNSET and value is None)
        },
        "constants": asdict(settings.loader.rules),
        "host": trainer.name and {"name": trainer.name, "from": str(Path.cwd()), **vars(trainer)},
        "defaults": settings.defaults if any(settings.defaults.values()) else None,
        "processor": settings.processor
        and [settings.processor, _latest_change(Path(settings.processor))],
        "max_tokens": settings.max_tokens,
        "repaired": settings.repaired,
        "use_audio_in_video": settings.hears_videos or None,
    }
    as_read_back: dict[str, Any] = json.loads(json.dumps(header, default=str))
    return as_read_back


def _latest_change(folder: Path) -> int:
    settings = [*folder.glob("*.json"), *folder.glob("*.jinja")]
    return max((file.stat().st_mtime_ns for file in settings), default=0)

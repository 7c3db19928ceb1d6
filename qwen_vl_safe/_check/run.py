"""One run of the check: records go through workers, into findings, a report and a clean copy."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from qwen_vl_safe._check import outputs
from qwen_vl_safe._check.batches import (
    WORKERS,
    Results,
    check_batch,
    exhibit_in_a_worker,
    run_locally,
    run_on_ray,
)
from qwen_vl_safe._check.clean_copies import clean_copies_of, note_on_roots, refuse_new_shards
from qwen_vl_safe._check.datasets import Table, open_dataset
from qwen_vl_safe._check.gallery import Gallery, entries_of
from qwen_vl_safe._check.header import report_header
from qwen_vl_safe._check.inputs import Inputs, inputs_of
from qwen_vl_safe._check.outputs import stopping_on_faults
from qwen_vl_safe._check.page.rendering import page_of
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
from qwen_vl_safe._datasets.tasks import MediaTask, Workload
from qwen_vl_safe._pickling import public
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe._sources.names import is_inline
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options

Wanted = Callable[[str | None, int, int], bool]  # asked of an input's name and offset, and a record

_BATCH_RECORDS = {"quick": 64, "load": 4, "full": 1}
# Handing a batch over costs as much as reading several headers, so a long list goes in larger ones.
_MANY_RECORDS, _LIGHT_BATCH_RECORDS = 4096, 256
_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")


@public
def check_dataset(
    path: PathLike | Sequence[PathLike] | Mapping[str, Any],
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
    convert: Callable[[Any], object] | None = None,
    html: PathLike | None = None,
    **part_defaults: Any,
) -> Iterator[Finding]:
    """Check a dataset, and yield its problems: first the records' in order, then the file's.

    Records that met a temporary fault, such as a busy server, are tried again after the others.
    The files that it writes are complete once the iterator is exhausted.

    Args:
        path: A table, a folder of shards, a pattern, a mix, a LeRobot folder or a folder of media;
            or a list of them. A training YAML among them gives the ``host``'s budgets, and alone
            it stands for its datasets.
        root: The folder, zip or tar archive, or URL prefix that relative media paths start from.
        options: How to load. None takes them from the environment.
        depth: "quick" reads headers, "load" what training reads, and "full" every frame.
        image_patch_size: Without a processor: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        report: A file for the findings. An unfinished one of the same run is resumed.
        write_clean: A file for the usable records; with several files, a folder or a mix file.
        shard: ``(I, N)`` takes every Nth record from I.
        workers: How many processes to use. None takes the usable cores.
        ray: True or an address, to run on Ray.
        host: Judge as "swift", "llamafactory", "verl", "transformers", "qwen-vl-finetune", "ovis"
            or "lerobot" does.
        processor: The folder of a saved processor, with which each record is rendered and counted.
        max_tokens: A longer record is an error. It needs ``processor``.
        lengths: A file for each record's count of tokens. It needs ``processor``.
        write_repaired: A folder for intact copies of damaged media, which the clean copy names.
        convert: Gives a record in a known layout for each row. If it raises a ``MediaError``, the
            record is unusable; any other error ends the check.
        html: A file for a page that shows the datasets, the findings and a sample of records.
        **part_defaults: As for ``prepare_inputs``: ``max_pixels``, ``fps`` and the like.

    Raises:
        RequestError: An argument is wrong, or an input is in no known layout.
        BackendUnavailableError: A library that the check needs is not installed.
        VisionError: Memory, disk or descriptors ran out, or an input changed during the check.
            This one is an ``OSError`` too.
    """
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise RequestError(f"workers must be 1 or more, not {workers!r}")
    trainer, given, configs = trainer_and_inputs(host, path)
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
    files = Outputs(report, write_clean, lengths, html)
    inputs = inputs_of(given, root, convert, configs)
    return CheckRun(inputs, settings, files, shard).findings(workers, ray)


class Outputs(NamedTuple):
    report: PathLike | None
    clean: PathLike | None
    lengths: PathLike | None
    page: PathLike | None


class CheckRun:
    """One check of one or more inputs.

    Findings number the records within each input. Shards and resuming number them across all
    inputs.
    """

    def __init__(
        self, inputs: Inputs, settings: CheckSettings, files: Outputs, shard: tuple[int, int]
    ) -> None:
        if len(shard) != 2 or not 0 <= shard[0] < shard[1]:
            raise RequestError(f"a shard is I/N with I from 0 to N - 1, not {shard!r}")
        if files.lengths is not None and settings.processor is None:
            raise RequestError("lengths come from a processor; name its folder with --processor")
        if inputs.convert is not None and settings.repaired is not None:
            raise RequestError(
                "--write-repaired cannot go with --convert, since the clean copy keeps the rows as "
                "they were, and only the function knows where they name their media"
            )
        self._inputs, self._settings, self._shard = inputs, settings, shard
        self._report, clean, self._lengths, self._page = (
            None if each is None else Path(each).absolute() for each in files
        )
        paths = {name: each.path for name, each in inputs.shards.items()}
        self._watched = {n: outputs.WatchedFile(p) for n, p in paths.items() if os.path.isfile(p)}
        is_alone = len(paths) == 1 and not inputs.is_mix
        self._datasets = {
            name: open_dataset(each, settings, is_alone) for name, each in inputs.shards.items()
        }
        self._offsets = [0]
        for dataset in list(self._datasets.values())[:-1]:
            self._offsets.append(self._offsets[-1] + dataset.count())
        self._clean = clean_copies_of(inputs, clean)
        self._check_outputs(clean)
        self.totals = Totals()
        self.flaws: list[Finding] = []
        self.clean_copy: Path | None = None  # once all of it is written

    def _check_outputs(self, clean: Path | None) -> None:
        shards = self._inputs.shards.values()
        paths = [each.path for each in shards]
        roots = {Path(each.source.root) for each in shards if each.source.root is not None}
        read = [
            *paths,
            *self._inputs.mix_files,
            *self._inputs.configs,
            *filter(os.path.isfile, roots),
        ]
        replaced = [*self._clean.files, *filter(None, (self._lengths, self._page))]
        outputs.refuse_clashes(read, self._report, replaced)
        refuse_new_shards(self._inputs, [*self._clean.files, *filter(None, [self._page])])
        is_robot = any(isinstance(each, LeRobotFolder) for each in self._datasets.values())
        if is_robot and clean is not None and self._shard[1] > 1:
            raise RequestError(
                "--write-clean cannot go with --shard for a LeRobot dataset, since an episode's "
                "files may fall into several shards"
            )
        if self._settings.repaired is not None:
            folder = Path(self._settings.repaired).resolve()
            if any(folder.is_relative_to(path.resolve()) for path in paths):
                raise RequestError(f"{folder} is inside the dataset; name a folder outside it")
            outputs.make_folder(folder)
        for folder in sorted({file.parent for file in self._clean.files if file != clean}):
            outputs.make_folder(folder)
        for output in replaced:
            outputs.require_writable(output)

    @cached_property
    def _due(self) -> dict[str | None, range]:
        """The numbers of each file's records that fall into this run's shard."""
        index, step = self._shard
        total = self._offsets[-1] + list(self._datasets.values())[-1].count()
        bounds = pairwise([*self._offsets, total])
        ranges = [range((index - start) % step, end - start, step) for start, end in bounds]
        return dict(zip(self._datasets, ranges, strict=True))

    def record_count(self) -> int:
        return sum(map(len, self._due.values()))

    def findings(
        self,
        workers: int | None,
        ray: bool | str,
        on_progress: Callable[[Totals], object] | None = None,
    ) -> Iterator[Finding]:
        selections, gallery = defaultdict[str | None, CleanSelection](CleanSelection), Gallery()
        with stopping_on_faults("reading or writing its own files"), ExitStack() as stack:
            stack.callback(WORKERS.clear)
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
                for finding in result.findings:
                    if self._clean.targets:
                        selections[finding.dataset].note(finding)
                    if self._page is not None:
                        gallery.add(finding)
                if on_progress is not None:
                    on_progress(self.totals)
                yield from result.findings
            yield from self.flaws
            unread = {flaw.dataset for flaw in self.flaws if flaw.kind == UNREAD_REST}
            if spool and self._lengths and not unread:
                self._write_lengths(self._lengths, spool.in_order())
            self._write_clean(selections, unread)
            if self._page is not None:
                self._write_page(self._page, gallery, workers, ray)

    def _write_clean(
        self, selections: Mapping[str | None, CleanSelection], unread: Collection[str | None]
    ) -> None:
        targets = self._clean.targets.items()
        for (name, target), offset in zip(targets, self._offsets, strict=False):
            if name not in unread:
                selections[name].in_shard = partial(self._is_due, 0, offset)
                with self._writing(target, [name]) as file:
                    self._datasets[name].write_clean(file, selections[name], target.name)
        if unread:
            return
        if self._clean.mix_file is not None:
            emptied = {n for n, due in self._due.items() if not any(map(selections[n].keeps, due))}
            with self._writing(self._clean.mix_file, self._datasets) as file:
                file.write(self._clean.mix_text(emptied).encode())
        self.clean_copy = self._clean.named

    def note_on_roots(self) -> str | None:
        return note_on_roots(self._inputs, self._clean)

    def _write_page(
        self, target: Path, gallery: Gallery, workers: int | None, ray: bool | str
    ) -> None:
        for flaw in self.flaws:
            gallery.add(flaw)
        show = partial(exhibit_in_a_worker, settings=self._settings.for_showing())
        with self._writing(target, self._datasets) as file:
            shown = gallery.selection(self._inputs, self._due, self.totals)
            entries = list(entries_of(shown, self._datasets, self._settings))
            tasks = [entry.task for entry in entries]
            with closing(_run(show, tasks, workers, ray)) as exhibits:
                pairs = zip(entries, exhibits, strict=True)
                file.write(page_of(self._inputs, self._settings, self.totals, shown, pairs))

    @contextmanager
    def _writing(self, target: Path, names: Iterable[str | None]) -> Iterator[IO[bytes]]:
        with (
            stopping_on_faults(f"writing {target}"),
            closing(outputs.Draft(target.parent)) as draft,
        ):
            with self._reading_inputs(names):
                yield draft.file
            draft.commit(target)

    @contextmanager
    def _reading_inputs(self, names: Iterable[str | None]) -> Iterator[None]:
        """Blames any error in the block on an input that has changed, if one has."""
        try:
            yield
        finally:
            for name in names:
                if name in self._watched:
                    self._watched[name].require_unchanged()

    def _write_lengths(self, target: Path, outcomes: Iterator[Outcome]) -> None:
        with self._writing(target, self._datasets) as file:
            for table, offset in zip(self._datasets.values(), self._offsets, strict=True):
                assert isinstance(table, Table)  # nothing else is opened with a processor
                values = table.values(partial(self._is_due, 0, offset))
                for value, outcome in zip(values, outcomes, strict=False):
                    file.write(length_line(outcome, value))

    def _results(self, workers: int | None, ray: bool | str) -> Results:
        with ExitStack() as stack:
            report, resumed, postponed = None, Totals(), list[RecordId]()
            if self._report is not None:
                datasets = list(self._datasets.values())
                header = report_header(self._inputs, datasets, self._shard, self._settings)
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
        return _run(check, self._batches(wanted), workers, ray)

    def _is_due(self, already_done: int, offset: int, number: int) -> bool:
        turn, shard = divmod(offset + number, self._shard[1])
        return shard == self._shard[0] and turn >= already_done

    def _batches(self, wanted: Wanted) -> Iterator[list[Workload]]:
        for (name, dataset), offset in zip(self._datasets.items(), self._offsets, strict=True):
            records = dataset.records(partial(wanted, name, offset))
            size, read = _BATCH_RECORDS[self._settings.depth], 0
            while True:
                with self._reading_inputs([name]):
                    batch = list(islice(records, size))
                if not batch:
                    break
                read += len(batch)
                size = _BATCH_RECORDS[self._settings.depth]
                if self._settings.depth == "quick" and read >= _MANY_RECORDS and _is_light(batch):
                    size = _LIGHT_BATCH_RECORDS
                yield batch if name is None else [replace(each, dataset=name) for each in batch]


def _is_light(batch: list[Workload]) -> bool:
    """Whether its media are all images that are named, and not held."""
    tasks = (task for record in batch for task in record.tasks)
    sources = (isinstance(task, MediaTask) and task.part.get("image") for task in tasks)
    return all(isinstance(source, str) and not is_inline(source) for source in sources)


def _run(
    work: Callable[[_Batch], _Result],
    batches: Iterable[_Batch],
    workers: int | None,
    ray: bool | str,
) -> Generator[_Result, None, None]:
    if ray:
        return run_on_ray(work, batches, ray if isinstance(ray, str) else None)
    return run_locally(work, batches, workers or usable_cores())

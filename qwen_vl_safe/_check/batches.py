"""Checks batches of records in killable workers, here or on a Ray cluster.

A hang or a crash is then one finding. Results come back in order.
"""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from qwen_vl_safe._check.exhibits import Exhibit, ExhibitTask
from qwen_vl_safe._check.reading import NOT_TRAINED_ON
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._check.worker import Request
from qwen_vl_safe._datasets.findings import (
    BatchResult,
    Finding,
    Outcome,
    RecordId,
    Tally,
    Totals,
    bucket,
    place_of_record,
)
from qwen_vl_safe._datasets.tasks import (
    AudioTask,
    DataFileTask,
    EpisodesTask,
    LengthTask,
    MediaTask,
    Problem,
    Task,
    Verdict,
    Workload,
)
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Child, ChildDiedError, ChildPool
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    MediaTimeoutError,
    RequestError,
    VisionError,
)

WORKERS = ChildPool("qwen_vl_safe._check.worker", most_idle=4096)
_POOL_KEY = "check"
_START_S = 300.0  # importing torch from a cold network disk is slow
_GRACE_S = 2.0  # lets the worker's own, better-worded timeout come first

_TaskVerdicts = list[tuple[Task, Verdict]]
_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
Results = Generator[BatchResult, None, None]

_BATCHES_AHEAD_PER_WORKER = 4


def check_batch(
    records: Sequence[Workload], settings: CheckSettings, is_retry: bool
) -> BatchResult:
    """Checks the records. On the first try, one that meets a temporary fault is put off."""
    verdicts = _verdicts_by_record([record.tasks for record in records], settings)
    if settings.processor is not None:
        counts = _verdicts_by_record(
            [_length_tasks(*pair) for pair in zip(records, verdicts, strict=True)], settings
        )
        verdicts = [media + count for media, count in zip(verdicts, counts, strict=True)]
    postponed: list[RecordId] = []
    result = BatchResult([], Totals(retried=len(records) if is_retry else 0), [], postponed)
    for record, own in zip(records, verdicts, strict=True):
        if not is_retry and _is_unchecked(record, own):
            postponed.append((record.dataset, record.number))
        else:
            _add_record(result, record, own, settings)
    return result


def exhibit_in_a_worker(task: ExhibitTask, settings: CheckSettings) -> Exhibit:
    (reply,) = _replies([task], settings)
    if isinstance(reply, Verdict):  # the worker hung or died
        return Exhibit([f"{problem.kind}: {problem.detail}" for problem in reply.problems])
    return reply


def _verdicts_by_record(
    tasks: Sequence[Sequence[Task]], settings: CheckSettings
) -> list[_TaskVerdicts]:
    replies = _replies([task for group in tasks for task in group], settings)
    verdicts = iter([reply for reply in replies if isinstance(reply, Verdict)])
    return [list(zip(group, verdicts, strict=False)) for group in tasks]


def _length_tasks(record: Workload, verdicts: _TaskVerdicts) -> list[Task]:
    """The task that counts a record's tokens, if all of its media could be measured."""
    media = [(t, v) for t, v in verdicts if isinstance(t, (MediaTask, AudioTask))]
    measures = [verdict.measure for task, verdict in media if task.counts]
    if record.chat is None or record.faults or None in measures:
        return []
    return [
        LengthTask(record.chat, [each for each in measures if each is not None], record.records)
    ]


def _is_unchecked(record: Workload, verdicts: _TaskVerdicts) -> bool:
    severities = {problem.severity for _, verdict in verdicts for problem in verdict.problems}
    return "unchecked" in severities and "error" not in severities and not record.faults


def _add_record(
    result: BatchResult, record: Workload, verdicts: _TaskVerdicts, settings: CheckSettings
) -> None:
    totals, vision_tokens, length = result.totals, 0, None
    tally, learned = Tally(records=1, unread=record.unread), 0
    own = [_finding(record, None, Problem("error", *fault)) for fault in record.faults]
    remarks = list(record.remarks)
    for task, verdict in verdicts:
        own += [_finding(record, task, problem) for problem in verdict.problems]
        remarks += verdict.remarks
        tally.missing += verdict.missing
        if isinstance(task, LengthTask):
            length, learned = verdict.tokens or None, verdict.learned or 0
        elif isinstance(task, (MediaTask, EpisodesTask)):
            vision_tokens += verdict.tokens
            totals.items += 1
            totals.missing += verdict.missing
            totals.seconds.update(map(bucket, verdict.seconds))
    usable = all(finding.severity != "error" for finding in own)
    is_unchecked = _is_unchecked(record, verdicts)
    totals.records += 1
    totals.unusable += not usable
    totals.unchecked += is_unchecked
    totals.remarks.update(remarks)
    if usable and not is_unchecked:
        tally.usable = 1
        if settings.trainer.name is not None or set(remarks).isdisjoint(NOT_TRAINED_ON.values()):
            tally.tokens, tally.learned = length or vision_tokens, learned
    totals.add_tally(record.dataset, tally)
    for remark in dict.fromkeys(remarks):
        totals.add_examples(remark, [place_of_record((record.dataset, record.number))])
    if usable and vision_tokens and not is_unchecked:
        totals.tokens[bucket(vision_tokens)] += 1
    if usable and length:
        totals.lengths[bucket(length)] += 1
    result.findings.extend(own)
    copies = [copy for _, verdict in verdicts for copy in verdict.copies]
    if copies or settings.processor is not None:
        result.outcomes.append(Outcome(record.dataset, record.number, usable, length, copies))


def _finding(record: Workload, task: Task | None, problem: Problem) -> Finding:
    severity, kind, detail, episodes = problem
    source = None
    if isinstance(task, (EpisodesTask, DataFileTask)):
        source, episodes = task.path, episodes or tuple(each.number for each in task.episodes)
    elif isinstance(task, MediaTask):
        source = Item(task.kind, task.part).source
    elif isinstance(task, AudioTask):
        source = Item("audio", task.part).source
    return Finding(
        record.number, severity, kind, source, detail, record.line, episodes, record.dataset
    )


def _replies(
    tasks: Sequence[Task | ExhibitTask], settings: CheckSettings
) -> Iterator[Verdict | Exhibit]:
    """Runs the tasks in a worker.

    A worker may be killed because of another task, so a task is blamed only on its second try.
    Reading a header costs less than sending its verdict, so those come in bunches, until a failure
    makes it matter which task was running.
    """
    timeout_s = settings.loader.options.timeout_s
    done, suspect, allowed_s = 0, None, timeout_s + _GRACE_S
    needs_torch = not all(isinstance(each, MediaTask) and each.kind == "image" for each in tasks)
    in_bunches = settings.depth == "quick" and not needs_torch
    while done < len(tasks):
        child, problem, healthy = _ready_child(settings, needs_torch), None, False
        try:
            request = Request(settings, tasks[done:], in_bunches=in_bunches)
            child.send(request, Deadline(allowed_s), "sending work")
            while done < len(tasks):
                replies = child.receive(Deadline(allowed_s), "loading it")
                if isinstance(replies, VisionError):
                    raise replies
                done += len(replies)
                yield from replies
            healthy = True
        except MediaTimeoutError:
            detail = f"timeout_s ({timeout_s:g} s) ran out twice"
            problem = Problem("error", "MediaTimeoutError", f"{detail}, and the worker was killed")
        except ChildDiedError as death:
            problem = Problem("error", "DecodeError", f"it crashed the worker twice ({death})")
        finally:
            if healthy:
                WORKERS.give_back(_POOL_KEY, child)
            else:
                child.kill()
        if in_bunches:
            in_bunches = False
        elif problem is not None and suspect == done:
            done += 1
            yield Verdict([problem])
        else:
            suspect = done


def _ready_child(settings: CheckSettings, needs_torch: bool, tries: int = 2) -> Child:
    """A worker that has started. Its start-up time does not count against any item's timeout."""
    child, deadline = WORKERS.take(_POOL_KEY), Deadline(_START_S)
    try:
        child.send(Request(settings, [], needs_torch), deadline, "starting")
        refusal = child.receive(deadline, "starting")
    except (ChildDiedError, MediaTimeoutError) as error:
        child.kill()
        if tries > 1 and isinstance(error, ChildDiedError):
            return _ready_child(settings, needs_torch, tries - 1)
        raise BackendUnavailableError(f"a checking worker does not start: {error}") from error
    if refusal is not None:
        child.kill()
        raise refusal
    return child


def _in_order(
    submit: Callable[[_Batch], Any],
    wait: Callable[[Any], _Result],
    batches: Iterable[_Batch],
    workers: int,
) -> Iterator[_Result]:
    """The batches' results, in order. Only a few are in flight, which keeps memory flat."""
    pending: deque[Any] = deque()
    for batch in batches:
        pending.append(submit(batch))
        if len(pending) >= workers * _BATCHES_AHEAD_PER_WORKER:
            yield wait(pending.popleft())
    while pending:
        yield wait(pending.popleft())


def run_locally(
    check: Callable[[_Batch], _Result], batches: Iterable[_Batch], workers: int
) -> Generator[_Result, None, None]:
    """The workers stay for the next call, until ``WORKERS`` is cleared."""
    pool = ThreadPoolExecutor(workers)
    try:
        yield from _in_order(
            lambda b: pool.submit(check, b), lambda f: f.result(), batches, workers
        )
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_ray(
    check: Callable[[_Batch], _Result], batches: Iterable[_Batch], address: str | None
) -> Generator[_Result, None, None]:
    """Checks the batches on Ray.

    Without an address, it uses the cluster that Ray finds by itself, or else starts a local one.
    """
    try:
        import ray
    except ImportError as error:
        raise BackendUnavailableError("checking on Ray needs it: pip install ray") from error
    ours = not ray.is_initialized()
    if ours:
        local = {} if address or os.environ.get("RAY_ADDRESS") else {"include_dashboard": False}
        try:
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False, **local)
        except (OSError, ValueError, RuntimeError) as error:
            raise RequestError(f"cannot reach Ray at {address}: {error}") from error

    def wait(reference: Any) -> _Result:
        try:
            result: _Result = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, VisionError):
                raise error.cause from error
            raise
        return result

    try:
        remote = ray.remote(num_cpus=1)(lambda batch: check(batch))
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield from _in_order(remote.remote, wait, batches, cores)
    finally:
        if ours:
            ray.shutdown()

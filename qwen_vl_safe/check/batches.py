"""Checks a batch of records in a killable worker, so that a hang or a crash is one finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._engine.loader import Loader
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Child, ChildDiedError, ChildPool
from qwen_vl_safe.check.findings import (
    Depth,
    EpisodesTask,
    Finding,
    Problem,
    Record,
    Task,
    Totals,
    Verdict,
    bucket,
)
from qwen_vl_safe.errors import BackendUnavailableError, MediaTimeoutError, VisionError

WORKERS = ChildPool("qwen_vl_safe.check.worker", most_idle=4096)
_KIND = "check"
_START_S = 300.0  # importing torch from a cold network disk is slow
_GRACE_S = 2.0  # lets the worker's own, better-worded timeout come first

BatchResult = tuple[list[Finding], Totals]


def check_batch(records: Sequence[Record], loader: Loader, depth: Depth) -> BatchResult:
    verdicts = iter(list(_verdicts([task for r in records for task in r.tasks], loader, depth)))
    findings: list[Finding] = []
    totals = Totals(records=len(records))
    for record in records:
        own = [
            Finding(record.number, "error", k, None, text, record.line) for k, text in record.faults
        ]
        tokens = 0
        for task, verdict in zip(record.tasks, verdicts, strict=False):
            own += [_finding(record, task, problem) for problem in verdict.problems]
            tokens += verdict.tokens
            totals.items += 1
            totals.missing += verdict.missing
            totals.seconds.update(map(bucket, verdict.seconds))
        if any(finding.severity == "error" for finding in own):
            totals.unusable += 1
        elif tokens:
            totals.tokens[bucket(tokens)] += 1
        findings += own
    return findings, totals


def _finding(record: Record, task: Task, problem: Problem) -> Finding:
    if isinstance(task, EpisodesTask):
        source, episodes = task.path, problem.episodes or tuple(e.number for e in task.episodes)
    else:
        source, episodes = Item(*task).source, ()
    severity, kind, detail, _ = problem
    return Finding(record.number, severity, kind, source, detail, record.line, episodes)


def _verdicts(tasks: list[Task], loader: Loader, depth: Depth) -> Iterator[Verdict]:
    """A worker may be killed for another's sake, so a task is blamed only on its second try."""
    done, suspect, allowed_s = 0, None, loader.options.timeout_s + _GRACE_S
    while done < len(tasks):
        child, problem, healthy = _ready_child(), None, False
        try:
            child.send((loader, depth, tasks[done:]), Deadline(allowed_s), "sending work")
            while done < len(tasks):
                reply = child.receive(Deadline(allowed_s), "loading it")
                if isinstance(reply, VisionError):
                    raise reply
                done += 1
                yield reply
            healthy = True
        except MediaTimeoutError:
            detail = f"timeout_s ({loader.options.timeout_s:g} s) ran out twice"
            problem = Problem("error", "MediaTimeoutError", f"{detail}, and the worker was killed")
        except ChildDiedError as death:
            problem = Problem("error", "DecodeError", f"it crashed the worker twice ({death})")
        finally:
            if healthy:
                WORKERS.give_back(_KIND, child)
            else:
                child.kill()
        if problem is not None and suspect == done:
            done += 1
            yield Verdict([problem])
        else:
            suspect = done


def _ready_child(tries: int = 2) -> Child:
    """Its start is waited for apart, so that it is never held against an item."""
    child, deadline = WORKERS.take(_KIND), Deadline(_START_S)
    try:
        child.send(None, deadline, "starting")
        child.receive(deadline, "starting")
    except (ChildDiedError, MediaTimeoutError) as error:
        child.kill()
        if tries > 1 and isinstance(error, ChildDiedError):
            return _ready_child(tries - 1)
        raise BackendUnavailableError(f"a checking worker does not start: {error}") from error
    return child

"""Counts every record's tokens: once for each machine, on all its cores.

The count is kept with the size and times of each local medium. A later run counts again only the
records whose media have changed, and those that failed for a reason that may have passed.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from tqdm import tqdm

from qwen_vl_safe._datasets.corpus import Numbers
from qwen_vl_safe._records.cells import as_list
from qwen_vl_safe._records.parts import kind_named_by
from qwen_vl_safe._records.record import Record
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.shared_files import SharedFile
from qwen_vl_safe._runtime.threads import usable_cores
from qwen_vl_safe._sources.archives import member_in
from qwen_vl_safe._sources.local import path_of
from qwen_vl_safe._sources.names import is_inline, is_remote
from qwen_vl_safe.errors import is_temporary

_ROWS_IN_A_CHUNK, _ROWS_IN_STEP = 500, 25
_WORTH_FORKING_S = 1.0
_UNCERTAIN = -1  # a stamp that matches no state of the files


class Counter(NamedTuple):
    read: Callable[[int], Sequence[Record]]
    # It gives None between its steps, and at last the tokens.
    measure: Callable[[Sequence[Record]], Iterator[int | None]]
    blames_the_record: Callable[[Exception], bool]


# A row's tokens, or 0 for a bad record; its local media, with NULs between them; and their stamp.
# A plain tuple unpickles quickly.
_Count = tuple[int, str, int]


class _Chunk(NamedTuple):
    rows: Numbers
    counts: list[_Count]


def count_rows(counter: Counter, rows: Numbers, shared: SharedFile | None) -> Numbers:
    """The tokens of these rows, with 0 for each that is known to be bad."""
    if shared is None:
        return _tokens_in(_counted(counter, rows))
    kept = _still_true(shared)
    if kept is not None:
        return kept
    with shared.turn():
        kept = _still_true(shared)  # another rank may have had its turn meanwhile
        if kept is not None:
            return kept
        chunks = _renewed(counter, shared.path) if shared.exists() else _counted(counter, rows)
        with shared.writing() as file:
            pieces = []
            for chunk in chunks:
                pickle.dump(tuple(chunk), file)
                pieces.append(_tokens_in([chunk]))
    return np.concatenate(pieces)


def _tokens_in(chunks: Iterable[_Chunk]) -> Numbers:
    return np.fromiter((count[0] for chunk in chunks for count in chunk.counts), np.int64)


def _stored(path: Path) -> Iterator[_Chunk]:
    with path.open("rb") as file:
        while file.peek(1):
            yield _Chunk(*pickle.load(file))


def _still_true(shared: SharedFile) -> Numbers | None:
    if not shared.exists():
        return None
    pieces = []
    for chunk in _stored(shared.path):
        if any(_stamp(files) != stamp for _, files, stamp in chunk.counts):
            return None
        pieces.append(_tokens_in([chunk]))
    return np.concatenate(pieces)


def _renewed(counter: Counter, path: Path) -> Iterator[_Chunk]:
    changed = [
        chunk.rows[[_stamp(files) != stamp for _, files, stamp in chunk.counts]]
        for chunk in _stored(path)
    ]
    new = (count for chunk in _counted(counter, np.concatenate(changed)) for count in chunk.counts)
    for chunk, rows in zip(_stored(path), changed, strict=True):
        for index in np.searchsorted(chunk.rows, rows).tolist():
            chunk.counts[index] = next(new)
        yield chunk


def _counted(counter: Counter, rows: Numbers) -> Iterator[_Chunk]:
    """Starts in this process, and forks one for each core if the rest would take long."""
    cores = usable_cores()
    size = max(1, min(_ROWS_IN_A_CHUNK, len(rows) // (8 * cores)))
    waiting = [rows[start : start + size] for start in range(0, len(rows), size)]
    with ExitStack() as stack:
        progress = stack.enter_context(_progress_bar(len(rows)))
        chunks: Iterator[_Chunk] = (_count_chunk(each, counter) for each in waiting)
        for done in range(len(waiting)):
            started = time.monotonic()
            chunk = next(chunks)
            is_slow = (time.monotonic() - started) * len(waiting) > _WORTH_FORKING_S
            if done == 0 and is_slow and cores > 1 and _may_fork():
                forking = multiprocessing.get_context("fork")
                pool = ProcessPoolExecutor(cores, forking, _start_worker, (counter,))
                stack.callback(pool.shutdown, cancel_futures=True)
                chunks = pool.map(_count_in_worker, waiting[1:])
            progress.update(len(chunk.rows))
            yield chunk


def _progress_bar(total: int) -> tqdm[NoReturn]:
    return tqdm(
        desc="Counting tokens",
        total=total,
        unit=" records",
        mininterval=0.1 if sys.stderr.isatty() else 15.0,
    )


def _may_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


_workers_counter: list[Counter] = []  # handed down by the fork, so that it need not pickle


def _start_worker(counter: Counter) -> None:
    import torch

    torch.set_num_threads(1)  # the parent's threads are not in this process
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _workers_counter.append(counter)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The workers of a killed run would wait for ever, and keep its memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _count_in_worker(rows: Numbers) -> _Chunk:
    return _count_chunk(rows, _workers_counter[0])


def _count_chunk(rows: Numbers, counter: Counter) -> _Chunk:
    """Takes a few rows through each step together.

    The code of all the steps does not fit in a core's caches, so row by row is far slower.
    """
    counts: dict[int, _Count] = {}
    for start in range(0, len(rows), _ROWS_IN_STEP):
        together = [_count(row, counter) for row in rows[start : start + _ROWS_IN_STEP].tolist()]
        for results in zip_longest(*together):
            counts.update(filter(None, results))
    return _Chunk(rows, [counts[row] for row in rows.tolist()])


def _count(row: int, counter: Counter) -> Iterator[tuple[int, _Count] | None]:
    """Gives None between its steps, and at last the row with its count."""
    records: Sequence[Record] = ()
    files, stamp = "", 0
    try:
        records = counter.read(row)
        files = "\0".join(filter(None, _files_of(records, most_frames=1)))
        stamp = _stamp(files)  # before measuring, so that a change meanwhile is not missed
        yield None
        for tokens in counter.measure(records):
            yield None if tokens is None else (row, (tokens, files, stamp))
    except Exception as error:
        if not counter.blames_the_record(error):
            raise
        # Loading it will put the cause in the ledger. Mending any of its frames may save it.
        names = list(_files_of(records, most_frames=None))
        is_uncertain = None in names or is_temporary(error) or _stamp(files) != stamp
        files = "\0".join(filter(None, names))
        yield row, (0, files, _UNCERTAIN if is_uncertain else _stamp(files))


def _files_of(records: Sequence[Record], most_frames: int | None) -> Iterator[str | None]:
    for medium in (each for record in records for each in record.media):
        frames = as_list(medium.source)
        if frames is not None:
            yield from map(_file_of, islice(frames, most_frames))
            continue
        name = _file_of(medium.source)
        yield name
        if name and medium.kind == "video":
            with suppress(OSError, ValueError):  # it is no folder, or measuring will refuse it
                inside = sorted(each for each in os.listdir(name) if kind_named_by(each))
                yield from (os.path.join(name, each) for each in inside[:most_frames])


def _file_of(source: object) -> str | None:
    """The local file that decides its tokens. Empty if the row holds it; None if it is remote."""
    name = unwrap(source) if isinstance(source, Mapping) else source
    if not isinstance(name, str) or is_inline(name):
        return ""
    if not is_remote(name):
        return path_of(name)
    member = member_in(name)
    return None if member is None else member.archive


def _stamp(files: str) -> int:
    stamp = 0
    for name in files.split("\0") if files else ():
        try:
            status = os.stat(name)
            state = b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except (OSError, ValueError) as error:
            state = type(error).__name__.encode()
        stamp = zlib.crc32(state, stamp)
    return stamp

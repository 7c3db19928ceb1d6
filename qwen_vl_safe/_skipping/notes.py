"""What the log and the ledger say about a record. Each thing is said once."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from qwen_vl_safe._ledger.ledger import Fault, current_worker, ledger_in
from qwen_vl_safe._runtime.logs import is_news
from qwen_vl_safe._skipping.claims import current_fetch
from qwen_vl_safe._skipping.origins import Origin
from qwen_vl_safe.errors import safe_line

_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class Note:
    event: str  # "skip", "repair" or "refusal"
    origin: Origin
    fault: Fault
    folders: tuple[Path, ...]
    repaired: str | None = None  # the loader's line about the item's repairs
    worker: int | None = field(default_factory=current_worker)

    def as_refusal(self) -> Note:
        """The note as it stands if the loop is refused the stand-in."""
        return replace(self, event="refusal") if self.event == "skip" else self


def tell(note: Note) -> None:
    """Inside a DataLoader, the note goes with its batch to the process that runs the loop.

    Only that one knows whether the record was skipped in the end, and what all workers have said.
    """
    fetch = current_fetch()
    if fetch is None:
        publish([note])
    else:
        fetch.notes.append(note)


def publish(notes: Iterable[Note]) -> None:
    for note in notes:
        line = _log_line(note)
        if line is not None and is_news(line):
            _logger.warning("%s", line)
        for folder in note.folders:
            if is_news(folder, note.event, note.origin, note.fault):
                fields = {"event": note.event, **note.origin.fields(), **note.fault.fields()}
                ledger_in(folder).write(**fields, worker=note.worker)


def _log_line(note: Note) -> str | None:
    origin = note.origin
    within = safe_line(origin.dataset)
    if origin.record_id is not None:
        within += f", id {safe_line(origin.record_id)}"
    if note.event == "skip":
        return f"skipped record {origin.record}: {note.fault.in_words()} (in {within})"
    if note.repaired is None:
        return None
    record = "" if origin.record is None else f"record {origin.record} "
    return f"{note.repaired} ({record}in {within})"

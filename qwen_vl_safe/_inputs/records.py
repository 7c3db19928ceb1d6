"""What a call was given, as records. Here the reader's refusal becomes the package's error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._records import layouts
from qwen_vl_safe._records.cells import as_list, shape_of
from qwen_vl_safe._records.reader import RowReader, read_messages, read_record
from qwen_vl_safe._records.record import Purpose, Record, RefusedError
from qwen_vl_safe._records.roots import Folder, Roots, named_root
from qwen_vl_safe._request.parts import as_batch
from qwen_vl_safe.errors import InvalidElementError, RequestError


def records_in(given: object, root: Folder | None) -> list[Record]:
    """The records in a conversation or a record, or in a list of either."""
    listed = as_list(given)
    if listed is not None and len(listed) and all(isinstance(each, Record) for each in listed):
        return [each for each in listed if isinstance(each, Record)]
    if isinstance(given, Mapping) or _is_llavas(given):
        return _read_rows([given], root, is_argument=True)
    if listed is not None and len(listed) and all(map(_is_row, listed)):
        return _read_rows(listed, root, is_argument=False)
    roots = Roots() if root is None else named_root(root)
    records = []
    for number, messages in enumerate(as_batch(given)[0]):
        with _refusing(f"conversation {number}"):
            records.append(read_messages(messages, roots))
    return records


def records_of_row(row: Row, reader: RowReader) -> list[Record]:
    if row.error is not None:
        raise InvalidElementError(f"the record cannot be read: {row.error}")
    with _refusing("the record"):
        return reader.read(row.value, row.is_padded)


def without_answer(record: Record) -> Record:
    """The prompt for ``generate``, which must not hold the answer that is to be generated."""
    if record.is_verbatim or not record.turns or record.turns[-1].role != "assistant":
        return record
    return replace(record, turns=record.turns[:-1])


def require_something_to_learn(record: Record) -> None:
    if record.purpose not in (Purpose.SUPERVISED, Purpose.MEDIA):
        columns = f", with the columns {list(record.unread)!r:.200}" * bool(record.unread)
        raise InvalidElementError(
            f"the record has nothing to learn: it is among {record.purpose.value} (the layout is "
            f"{record.layout}{columns}). To learn an answer, give it as the last turn or as "
            "'response'; to generate one, pass add_generation_prompt=True"
        )


def _read_rows(rows: Sequence[object], root: Folder | None, is_argument: bool) -> list[Record]:
    roots = named_root(root)
    try:
        return [read_record(row, roots) for row in rows]
    except RefusedError as error:
        if is_argument and error.kind == "unknown_layout":
            raise RequestError(
                "conversations must be a list of messages, a record, or a list of either; "
                f"found {shape_of(rows[0])}, and a record has {layouts.EXPECTED}"
            ) from error
        raise InvalidElementError(f"the record cannot be used: {error}") from error


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise InvalidElementError(f"{what} cannot be used: {error}") from error


def _is_row(value: object) -> bool:
    if isinstance(value, Mapping):
        return not layouts.is_message(value) and value.keys() != {"role"}
    return _is_llavas(value)


def _is_llavas(value: object) -> bool:
    """Whether it is a list of LLaVA's turns, which no chat template reads as they are."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(t, Mapping) and "from" in t and "role" not in t for t in value)

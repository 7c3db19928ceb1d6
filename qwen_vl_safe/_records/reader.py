"""Reads a row into a ``Record``, or refuses it. See Note [A closed reader]."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qwen_vl_safe._records import boxes, columns, layouts, settings, tags, tools
from qwen_vl_safe._records.cells import Cell, Fields, as_list, copied, decoded, entries, shape_of
from qwen_vl_safe._records.layouts import Found, RecordLayout
from qwen_vl_safe._records.parts import PartReader
from qwen_vl_safe._records.record import (
    Address,
    Json,
    Medium,
    Purpose,
    Record,
    RefusedError,
    Turn,
)
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._records.turns import read_turns, weight_in
from qwen_vl_safe._request.kinds import KINDS
from qwen_vl_safe.errors import is_machine_fault

Convert = Callable[[Any], object]

_ID_COLUMNS = ("id", "uid", "idx")  # the ledger names a record by them


@dataclass(frozen=True)
class RowReader:
    """How the rows of one dataset are read."""

    roots: Roots = field(default_factory=Roots)
    convert: Convert | None = None  # the user's, from any layout to a known one
    defaults: Json = field(default_factory=dict)  # for parts, below the row's own settings

    def read(self, row: object, is_padded: bool = False) -> list[Record]:
        """What ``convert`` raises is passed on: it is the user's bug, or the user's verdict."""
        if self.convert is not None:
            row = self.convert(copied(row))  # it may change the row, which is read again later
        records = read_row(row, self.roots, is_padded)
        if not self.defaults:
            return records
        return [settings.with_dataset_defaults(each, self.defaults) for each in records]

    def sources_in(self, rows: Iterable[object]) -> Iterator[object]:
        """The sources that the readable rows name."""
        for row in rows:
            try:
                records = self.read(row)
            except (
                Exception
            ) as error:  # it is raised again, and reported, when the row's turn comes
                if is_machine_fault(error):
                    raise
                continue
            for record in records:
                yield from (each.source for each in (*record.media, *record.unseen))


def read_row(row: object, roots: Roots, is_padded: bool = False) -> list[Record]:
    """The records of a row: one, or the several of a pack that qwen-vl-finetune has made.

    ``is_padded`` says that the row comes from an Arrow table.
    """
    if not is_pack(row):
        return [read_record(row, roots, is_padded)]
    records = []
    for entry in entries(row, ()):
        try:
            records.append(read_record(entry.value, roots, is_padded, entry.at))
        except RefusedError as error:
            raise RefusedError(f"{error} (entry {entry.at[0]} of its pack)", error.kind) from error
    return records


def is_pack(row: object) -> bool:
    if not isinstance(row, list):
        return False
    return any(isinstance(each, Mapping) and "conversations" in each for each in row)


def read_record(row: object, roots: Roots, is_padded: bool = False, at: Address = ()) -> Record:
    if isinstance(row, list) and all(map(layouts.is_message, row)):
        fields, layout = Fields({}), layouts.LAYOUTS[0]
        found: Found | None = Found(layouts.messages_in(Cell(at, row)))
    elif isinstance(row, Mapping) and not layouts.is_message(row):
        fields = Fields(row, at)
        layout, found = _first_layout(fields)
    else:
        raise _unknown_layout(row)
    if found is None:
        return _media_alone(fields, PartReader(roots))
    messages = layouts.with_preamble(found.messages, fields)
    reader = PartReader(roots, is_padded or _look_padded(messages))
    turns = read_turns(messages, reader)
    if not turns:
        raise RefusedError("it has no messages")
    has_own = any(each.source is not None for turn in turns for each in turn.media)
    media = columns.media_in(fields, reader, has_own)
    unseen = tuple(_rejected_media(fields, reader))
    kinds = {each.kind for each in media}
    kinds.update(each.kind for turn in turns for each in turn.media if each.source is not None)
    columns.refuse_unread_media(fields, kinds)
    turns = tags.with_media(turns, media, layout.adds_missing_tags)
    if {"video", "audio"} <= kinds:
        turns = tags.with_namesakes_paired(turns)
    turns, purpose = _with_purpose(_with_weights(turns, fields, layout), found)
    switches, budgets = _template_keywords(fields)
    turns = settings.with_settings(turns, fields, budgets, purpose is Purpose.SUPERVISED)
    schemas = fields.take("tools", "functions", "available_tools")
    hears = fields.take("use_audio_in_video", "use_audio") if "video" in kinds else None
    objects = boxes.objects_in(fields, turns)
    calls = fields.peek("tool_calls", "function_call")
    if calls is not None and as_list(decoded(calls.value)) is not None:
        raise RefusedError(f"the column {calls.key!r} belongs to no turn; put it into an answer")
    return Record(
        tuple(turns),
        layout.name,
        purpose,
        tools=() if schemas is None else tools.schemas_in(schemas.value, reader.is_padded),
        switches=switches,
        objects=objects,
        hears_videos=hears is not None and bool(weight_in(hears)),
        reference=layouts.reference_in(fields),
        unseen=unseen,
        unread=_unread(fields),
    )


def read_messages(messages: object, roots: Roots) -> Record:
    """A call's own list of messages. Its tags are text, and the template judges its roles."""
    found = layouts.messages_in(Cell((), messages))
    reader = PartReader(roots, _look_padded(found), is_verbatim=True)
    turns, purpose = _with_purpose(read_turns(found, reader), Found(found))
    return Record(tuple(turns), "messages", purpose, is_verbatim=True)


def _first_layout(row: Fields) -> tuple[RecordLayout, Found | None]:
    for layout in layouts.LAYOUTS:
        found = layout.find(row)
        if found is not None:
            break
    return layout, found


def _media_alone(row: Fields, reader: PartReader) -> Record:
    media = columns.media_in(row, reader)
    if not media:
        raise _unknown_layout(row.given)
    return Record((), "media", Purpose.MEDIA, unseen=tuple(media), unread=_unread(row))


def _unknown_layout(row: object) -> RefusedError:
    if layouts.is_message(row):
        detail = f"found {shape_of(row)}, as of one message; list a record's under 'messages'"
        return RefusedError(detail, "unknown_layout")
    found = shape_of(row)
    if isinstance(row, Mapping) and any(isinstance(row.get(k), str) for k in ("text", "response")):
        found += ", as of plain text for pretraining, which has no turns"
    return RefusedError(
        f"found {found}; expected {layouts.EXPECTED}. `convert` can adapt any other layout",
        "unknown_layout",
    )


def _look_padded(messages: list[layouts.Message]) -> bool:
    """Whether the row has been through a table, which gives a question null for tool calls."""
    for message in messages:
        if message.role == "user" and message.fields is not None:
            return message.fields.given.get("tool_calls", ()) is None
    return False


def _rejected_media(row: Fields, reader: PartReader) -> Iterator[Medium]:
    for kind in KINDS:
        column = row.take(f"rejected_{kind}s")
        if column is not None:
            yield from columns.column_media(column, kind, reader)


def _with_weights(turns: list[Turn], row: Fields, layout: RecordLayout) -> list[Turn]:
    """Applies a mark that the row has for all its answers, or a list with one for each."""
    answers = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if not answers:
        return turns
    mark, verdict = _mark_in(row), _verdict_in(row, layout, len(answers))
    if mark is not None:
        values = as_list(decoded(mark.value)) or [mark.value] * len(answers)
    elif verdict is not None:  # which is on the last answer. Nobody has judged the earlier ones.
        mark, values = verdict, [0] * (len(answers) - 1) + [verdict.value]
    else:
        return turns
    if len(values) == len(turns):
        values = [values[number] for number in answers]
    if len(values) != len(answers):
        raise RefusedError(f"{mark.key!r} has {len(values)} values for {len(answers)} answers")
    weighted = list(turns)
    for number, value in zip(answers, values, strict=True):
        weight = turns[number].weight * weight_in(mark._replace(value=value))
        weighted[number] = replace(turns[number], weight=weight)
    return weighted


def _mark_in(row: Fields) -> Cell | None:
    mark = row.take("loss_scale", "loss_weight", "loss_mask", "loss")
    # Any other value of these may be a thing's own weight, and would change nothing.
    weight = row.peek("weight", "sample_weight")
    if mark is None and weight is not None and str(weight.value) in ("0", "0.0"):
        return row.take(weight.name)
    return mark


def _verdict_in(row: Fields, layout: RecordLayout, answers: int) -> Cell | None:
    """KTO's true or false. Outside its own layout and column, a number is taken for a class."""
    label = row.peek("kto_tag", "label")
    if label is None:
        return None
    listed = as_list(decoded(label.value))
    if listed is not None and len(listed) == answers > 1 and {*map(str, listed)} == {"0", "1"}:
        raise RefusedError(
            f"{label.key!r} may mark which answers to learn, or list classes; give marks as "
            "'loss_mask', or rename the column"
        )
    is_ktos = label.name == "kto_tag" or layout.name == "prompt and completion"
    if str(label.value).lower() in ("true", "false", *(("0", "1") if is_ktos else ())):
        return row.take(label.name)
    return None


def _with_purpose(turns: list[Turn], found: Found) -> tuple[list[Turn], Purpose]:
    purpose = found.purpose
    if purpose is None and turns and turns[-1].role != "assistant":
        purpose = found.if_unanswered
    if purpose is not None:
        return [replace(turn, weight=0) for turn in turns], purpose
    if any(turn.is_learned for turn in turns):
        return turns, Purpose.SUPERVISED
    if any(turn.role == "assistant" for turn in turns):
        return turns, Purpose.UNDESIRABLE
    return turns, Purpose.PROMPT


def _template_keywords(row: Fields) -> tuple[Json, Json]:
    """The switches for the template, and the budgets that ms-swift keeps among them."""
    column = row.take("chat_template_kwargs")
    if column is None:
        return {}, {}
    given = decoded(column.value)
    if not isinstance(given, Mapping):
        raise RefusedError(f"{column.key!r} must be an object, not {shape_of(given)}")
    # A record must not bring a template of its own.
    kept = {k: v for k, v in given.items() if v is not None and k != "chat_template"}
    budgets = {key: kept.pop(key) for key in kept.keys() & settings.BUDGET_KEYS}
    return kept, budgets


def _unread(row: Fields) -> tuple[str, ...]:
    return tuple(cell.key for cell in row.unread() if cell.name not in _ID_COLUMNS)

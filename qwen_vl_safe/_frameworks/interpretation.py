"""What a trainer makes of a row: the media that it loads, its conversation, and its objections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from qwen_vl_safe._datasets.tasks import AudioTask, Chat, Fault, MediaTask
from qwen_vl_safe._inputs.messages import messages_of
from qwen_vl_safe._inputs.sizing import Defaults
from qwen_vl_safe._inputs.slots import slots_of
from qwen_vl_safe._records.boxes import boxes_of
from qwen_vl_safe._records.cells import decoded, entries, is_filled
from qwen_vl_safe._records.reader import RowReader
from qwen_vl_safe._records.record import Address, Medium, Purpose, Record, RefusedError
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.parts import source_in


@dataclass
class Interpretation:
    tasks: list[MediaTask | AudioTask] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    chat: Chat | None = None  # with empty slots for the media
    records: Sequence[Record] = ()  # where the trainer reads the row as we do

    def count(self, kind: Kind) -> int:
        return sum(isinstance(t, MediaTask) and t.kind == kind and t.counts for t in self.tasks)

    def require_tags(self, name: str, tags: int, given: int) -> None:
        if tags != given:
            self.faults.append(("tag_mismatch", f"{tags} <{name}> tags for {given} {name}s"))


Interpreter = Callable[[object], Interpretation]


def as_we_read(
    row: object,
    reader: RowReader,
    is_padded: bool = False,
    defaults: Defaults | None = None,
    hears_videos: bool = False,
) -> Interpretation:
    """The row by our own reader. A pack is usable only if every record in it is."""
    try:
        records = reader.read(row, is_padded)
        tasks = [task for each in records for task in _tasks(each, defaults or {}, hears_videos)]
    except RefusedError as error:
        return Interpretation(faults=[(error.kind, str(error))])
    chats = [_chat(each) for each in records if each.purpose is not Purpose.MEDIA]
    chat = chats[0]._replace(packed_with=chats[1:]) if chats else None
    return Interpretation(tasks, chat=chat, records=records)


def _tasks(
    record: Record, defaults: Defaults, hears_videos: bool
) -> Iterator[MediaTask | AudioTask]:
    boxes, images = boxes_of(record), 0
    for item, medium, _ in slots_of(record, 0, defaults, hears_videos):
        if item.kind == "audio":
            yield AudioTask(item.part, promised_s=medium.promised_s)
            continue
        own = [box for box in boxes if box.image == images and item.kind == "image"]
        images += item.kind == "image"
        yield MediaTask(item.kind, item.part, medium.address, True, own, medium.promised_s)
    yield from (task_of(each, record.purpose is Purpose.MEDIA) for each in record.unseen)


def task_of(medium: Medium, counts: bool) -> MediaTask | AudioTask:
    if medium.kind == "audio":
        return AudioTask(medium.part, counts)
    return MediaTask(medium.kind, medium.part, medium.address, counts)


def _chat(record: Record) -> Chat:
    keywords = {"tools": list(record.tools) or None, "chat_template_kwargs": record.switches}
    return Chat(messages_of(record), keywords)


def rooted_task(kind: Kind, part: Mapping[str, object], at: Address, roots: Roots) -> MediaTask:
    source = source_in(part, kind)
    if source is None:
        return MediaTask(kind, dict(part), at)
    return MediaTask(kind, {**part, kind: roots.resolve(source)}, at)


def sounds_under(key: str, row: Mapping[str, object], roots: Roots) -> list[AudioTask]:
    sources = (entry.value for entry in entries(row.get(key), ()) if is_filled(entry.value))
    return [AudioTask({"audio": roots.resolve(source)}, counts=False) for source in sources]


def template_keywords(row: Mapping[str, object]) -> dict[str, object]:
    """A row's tools and switches, as a trainer hands them to the template."""
    tools, given = decoded(row.get("tools")), row.get("chat_template_kwargs")
    # A record must not bring a template of its own.
    switches = {**given, "chat_template": None} if isinstance(given, Mapping) else None
    is_listed = is_filled(tools) and not isinstance(tools, str)
    return {"tools": tools if is_listed else None, "chat_template_kwargs": switches}

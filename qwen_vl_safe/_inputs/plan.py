"""``Plan``: what a record becomes. Each item's size, frames and times; the text; the tokens.

A plan is made from the shapes of the record's media. Those come from headers to count tokens, and
from the loaded media to make a sample, so the two cannot disagree on anything else.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qwen_vl_safe._image.decode import image_header
from qwen_vl_safe._inputs import messages
from qwen_vl_safe._inputs.call import Call
from qwen_vl_safe._inputs.chat import Template
from qwen_vl_safe._inputs.messages import Message
from qwen_vl_safe._inputs.slots import Slot
from qwen_vl_safe._loader.handlers import Item, Loaded
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._models.family import Family
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._records.boxes import (
    BoxSpace,
    as_shares,
    boxes_of,
    has_object_tags,
    in_model_units,
    lowest_stored_row,
)
from qwen_vl_safe._records.record import Box, Record
from qwen_vl_safe._request.geometry import Shape
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe.errors import DecodeError, InvalidElementError, naming
from qwen_vl_safe.repairs import Repair

_MOST_OUTSIDE = 1.05  # of its side: rounding to patches moves the edge of an image
_SLACK_S = 1.0  # by which a range may end after its file does


class Planned(NamedTuple):
    slot: Slot
    shape: Shape | None  # None if the item is dropped
    repairs: Sequence[Repair] = ()

    @property
    def is_placeholder(self) -> bool:
        return any(repair.kind == "placeholder" for repair in self.repairs)


@dataclass(frozen=True)
class Plan:
    model: Model
    template: Template
    record: Record
    items: Sequence[Planned]
    messages: list[Message]
    text: str  # with one pad token for each medium

    @cached_property
    def ids(self) -> list[int]:
        """Those of ``text``."""
        return self.model.encode(self.text)

    @cached_property
    def length(self) -> int:
        """The tokens of the whole sample."""
        kept = [(each.slot, each.shape) for each in self.items if each.shape is not None]
        seen = [shape for slot, shape in kept if slot.item.kind != "audio"]
        written = self.model.written_out(self.text, seen)
        ids = self.ids if written == self.text else self.model.encode(written)
        length = len(ids) + self.model.added_pads(seen)
        sounds = [(slot, shape.duration_s) for slot, shape in kept if slot.item.kind == "audio"]
        hearing = self.model.family.hearing
        if hearing is None or not sounds:
            return length
        for slot, _ in sounds:  # any other has one pad token in the text already
            length += hearing.tokens_around_a_videos if slot.is_sound_of_video else -1
        return length + sum(self.model.sound_tokens([seconds for _, seconds in sounds]))


def plans_of(
    call: Call, measured: Sequence[Loaded[Shape]], foreseen: Sequence[Plan] = ()
) -> list[Plan]:
    """A plan for each record of the call, from one result for each of its slots.

    A plan that was ``foreseen`` from headers is kept, if loading has found nothing else.
    """
    results = iter(measured)
    plans = []
    for number, slots in enumerate(call.slots):
        pairs = zip(slots, results, strict=False)
        items = [Planned(slot, result.value, result.repairs) for slot, result in pairs]
        if foreseen and all(map(_is_as_foreseen, items, foreseen[number].items)):
            plans.append(foreseen[number])
        else:
            plans.append(plan_of(call, number, items))
    return plans


def _is_as_foreseen(found: Planned, foreseen: Planned) -> bool:
    if found.repairs or foreseen.repairs or found.shape is None or foreseen.shape is None:
        return False
    return found.shape._replace(source_size=None) == foreseen.shape._replace(source_size=None)


def plan_of(call: Call, number: int, items: Sequence[Planned]) -> Plan:
    record, template, family = call.records[number], call.templates[number], call.model.family
    for each in items:
        if each.shape is not None and not each.repairs:
            require_promised_length(each.slot.item, each.slot.medium.promised_s, each.shape)
    filled = with_boxes(record, items, family, call.loader)
    places = [each.slot.item.place for each in items if each.shape is not None]
    places += call.unloaded_sounds(number)
    written = messages.messages_of(filled, {place[1:] for place in places if place})
    written = messages.with_markup_written(written, filled, template.names, family.markup)
    text = template.render_whole(written, number, call.kinds)
    template.require_tools_shown(written, number)
    return Plan(call.model, template, record, items, written, text)


def with_boxes(record: Record, items: Sequence[Planned], family: Family, loader: Loader) -> Record:
    """The record with its ``objects`` written for the images as the model gets them."""
    images = [each for each in items if each.slot.item.kind == "image"]
    is_capped = family.boxes_are_in_pixels and any(map(_has_own_cap, images))
    if record.objects is None and not is_capped and not any(each.repairs for each in images):
        return record
    boxes, frames = boxes_of(record), dict[int, BoxSpace]()
    for number, image in enumerate(images):
        own = [box for box in boxes if box.image == number]
        if not own:
            continue
        item = image.slot.item
        with naming(item.source, str(item.place)):
            if image.shape is None or image.is_placeholder:
                raise DecodeError("it cannot be read, and the record marks a box on it")
            frames[number] = frame_of(item, image.shape, family, loader.job(1))
            require_whole_boxes(own, frames[number], image.repairs)
            if is_capped and _has_own_cap(image):
                _require_boxes_inside(own, frames[number])
    if record.objects is None or not has_object_tags(record.turns):
        return record
    numbers = [in_model_units(box, frames[box.image]) for box in record.objects.boxes]
    return messages.with_objects_filled(record, numbers, family.markup)


def _has_own_cap(image: Planned) -> bool:
    return "max_pixels" in image.slot.medium.settings


def _require_boxes_inside(boxes: Sequence[Box], frame: BoxSpace) -> None:
    in_pixels = (box for box in boxes if box.units == "model")
    if any(max(as_shares(box, frame)) > _MOST_OUTSIDE for box in in_pixels):
        raise InvalidElementError(
            f"its max_pixels shrinks it to {frame.size.width}x{frame.size.height}, and a box in "
            "the text is in the pixels of a larger image; give it in 'objects', which is scaled"
        )


def frame_of(image: Item, shape: Shape, family: Family, job: Job) -> BoxSpace:
    turn, upright = image_header(source_in(image.part, "image"), job)
    return BoxSpace(shape.size, family.box_units(shape.size), turn.size(upright), turn)


def require_whole_boxes(boxes: Sequence[Box], frame: BoxSpace, repairs: Sequence[Repair]) -> None:
    """A model that is taught a box in the grey rows of a cut file learns to see things."""
    lost = max((repair.lost for repair in repairs if repair.kind == "truncated"), default=0)
    if lost and any(lowest_stored_row(box, frame) > 1 - lost for box in boxes):
        raise DecodeError(f"it is cut off, and a box reaches into the {lost:.0%} that is lost")


def require_promised_length(item: Item, promised_s: float | None, shape: Shape) -> None:
    """``start`` and ``end`` that reach past the file count frames, or are those of another file."""
    if promised_s is not None and shape.duration_s < promised_s - _SLACK_S:
        with naming(item.source):
            raise InvalidElementError(
                f"'start' and 'end' span {promised_s:g} s, of which it has {shape.duration_s:.1f}; "
                "if they are not seconds in this file, remove them"
            )

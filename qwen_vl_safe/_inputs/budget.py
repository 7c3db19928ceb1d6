"""Plans from headers: what records cost in tokens, and smaller sizes for those too long."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from qwen_vl_safe._inputs.call import Call, read_call
from qwen_vl_safe._inputs.omni import dropped_together
from qwen_vl_safe._inputs.plan import Plan, Planned, plan_of, plans_of
from qwen_vl_safe._inputs.records import records_in
from qwen_vl_safe._inputs.sizing import (
    GROUPS,
    SizingMode,
    require_count,
    sized_loader,
    split_defaults,
)
from qwen_vl_safe._inputs.slots import slots_of
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._pickling import public
from qwen_vl_safe._records.boxes import images_with_positions
from qwen_vl_safe._records.roots import Folder
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.requests import parse
from qwen_vl_safe.errors import LimitError, RequestError
from qwen_vl_safe.options import Options

_STEPS = 1 << 16  # of the search for the share of its area that each item keeps


@public
def count_vision_tokens(
    conversations: Any,
    *,
    image_patch_size: int | None = None,
    processor: Any = None,
    sizing: SizingMode = "upstream",
    options: Options | None = None,
    root: Folder | None = None,
    max_tokens: int | None = None,
    **part_defaults: Any,
) -> list[int]:
    """The number of pad tokens that each image and video will take, in order.

    It reads headers and packet lists, and decodes only a video whose container cannot be trusted.
    An item that would be dropped counts 0.

    Args:
        conversations: A list of messages or a record, or a list of either.
        image_patch_size: Without a processor: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        processor: With it, the counts are those of ``prepare_inputs``, whose limits depend on it.
        sizing: As for ``prepare_inputs``. "processor" needs a processor.
        options: How to load. None takes them from the environment.
        root: The folder that relative media paths start from.
        max_tokens: As for ``prepare_inputs``. It needs a processor.
        **part_defaults: As for ``prepare_inputs``: ``max_pixels``, ``fps`` and the like. With
            ``max_tokens`` the text counts too, so the template's keywords are taken as well.

    Raises:
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that a source needs is not installed.
        RequestError: An argument is wrong.
    """
    if processor is None and image_patch_size is None:
        raise RequestError("count_vision_tokens needs a processor or an image_patch_size")
    model = None if processor is None else Model(processor)
    defaults, others = split_defaults(part_defaults)
    loader, defaults = sized_loader(model, sizing, defaults, options, None, image_patch_size)
    records = records_in(conversations, root)
    if max_tokens is None:
        _refuse_keywords(others)
        slots = [slots_of(each, n, defaults, hears_videos=False) for n, each in enumerate(records)]
        items = [slot.item for own in slots for slot in own if slot.item.kind != "audio"]
        shapes = [each.value for each in loader.measure(items)]
    else:
        require_count(max_tokens=max_tokens)
        call = read_call(processor, records, options=options, sizing=sizing, **part_defaults)
        _refuse_keywords(call.keywords, "padding", "return_tensors", "text_kwargs", "audio_kwargs")
        planned = [each for plan in plan_from_headers(call, max_tokens) for each in plan.items]
        shapes = [each.shape for each in planned if each.slot.item.kind != "audio"]
    return [geometry.token_count(loader.rules, s, loader.factor) if s else 0 for s in shapes]


def _refuse_keywords(keywords: Mapping[str, object], *allowed: str) -> None:
    if unknown := sorted(keywords.keys() - {*GROUPS.values(), *allowed}):
        raise RequestError(f"count_vision_tokens does not take {', '.join(unknown)}")


def plan_from_headers(call: Call, max_tokens: int | None) -> list[Plan]:
    """For each record, the largest sizes at which it has no more than ``max_tokens``."""
    measured = call.loader.measure(call.items, report=False)  # loading will report it
    plans = plans_of(call, dropped_together(measured))
    if max_tokens is None:
        return plans
    return [fitted(plan, max_tokens, call, number) for number, plan in enumerate(plans)]


def fitted(plan: Plan, max_tokens: int, call: Call, number: int) -> Plan:
    """Shrinks every item by the same share of its area, until the whole fits.

    The search goes by the sizes that were measured, whose proportions are those of the sources only
    roughly. So its answer is measured again, and is lowered if it was too high.
    """
    if plan.length <= max_tokens:
        return plan
    shrinking = _Shrinking(plan, call)
    room = max_tokens - plan.length + shrinking.pad_tokens(_STEPS)
    while True:
        step = max(0, bisect_right(range(_STEPS), room, key=shrinking.pad_tokens) - 1)
        smaller = plan_of(call, number, shrinking.measured(step))
        if smaller.length <= max_tokens:
            return smaller
        if step == 0:
            why = "; an image with positions in pixels keeps its size" * bool(shrinking.fixed)
            raise LimitError(
                f"conversation {number} needs {smaller.length:,} tokens with its images and videos "
                f"at their least sizes, which is above max_tokens ({max_tokens:,}){why}"
            )
        room = shrinking.pad_tokens(step) - 1


class _Shrinking:
    """A plan's images and videos at ``step / _STEPS`` of their areas."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self._items, self._model, self._loader = plan.items, plan.model, call.loader
        images = [n for n, each in enumerate(plan.items) if each.slot.item.kind == "image"]
        self.fixed: Sequence[int] = ()
        if plan.model.family.boxes_are_in_pixels:
            self.fixed = images[: images_with_positions(plan.record)]
        self._least_areas = {
            number: least
            for number, each in enumerate(plan.items)
            if number not in self.fixed and (least := self._least_area(each)) is not None
        }

    def _least_area(self, planned: Planned) -> float | None:
        """None for an item that keeps its size."""
        item = planned.slot.item
        if item.kind == "audio" or planned.shape is None or planned.is_placeholder:
            return None
        sizing = parse(item.part, item.kind).sizing
        if sizing.named_size is not None:
            return None
        return sizing.min_pixels or self._loader.rules.image_min_token_num * self._model.factor**2

    def _caps(self, step: int) -> dict[int, int]:
        """The ``max_pixels`` of each item that becomes smaller."""
        caps = {}
        for number, least in self._least_areas.items():
            shape = self._items[number].shape
            assert shape is not None
            area = math.prod(shape.size)
            cap = math.ceil(max(area * step / _STEPS, least))
            if cap < area:
                caps[number] = cap
        return caps

    def pad_tokens(self, step: int) -> int:
        caps, factor, total = self._caps(step), self._model.factor, 0
        for number, (slot, shape, _) in enumerate(self._items):
            if shape is None or slot.item.kind == "audio":
                continue
            if number in caps:
                scale = math.sqrt(caps[number] / math.prod(shape.size))
                sides = (geometry.floor_by_factor(side * scale, factor) for side in shape.size)
                shape = shape._replace(size=Size(*(max(factor, side) for side in sides)))
            total += self._model.pad_tokens(shape)
        return total

    def measured(self, step: int) -> list[Planned]:
        caps, items = self._caps(step), list(self._items)
        asked = [items[number].slot.item for number in caps]
        capped = [
            item._replace(part={**item.part, "max_pixels": cap})
            for item, cap in zip(asked, caps.values(), strict=True)
        ]
        for number, result in zip(caps, self._loader.measure(capped, report=False), strict=True):
            slot = items[number].slot._replace(item=result.item)
            items[number] = Planned(slot, result.value, result.repairs)
        return items

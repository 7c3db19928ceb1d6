"""What conversations cost in tokens, told from headers; and smaller sizes for those too long."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from qwen_vl_safe._datasets.records import Measure
from qwen_vl_safe._inputs.call import Call, read_call
from qwen_vl_safe._inputs.lengths import Model, planned_times
from qwen_vl_safe._inputs.omni import dropped_together, sound_tokens
from qwen_vl_safe._inputs.records import Folder, chats_in
from qwen_vl_safe._inputs.sizing import GROUPS, SizingMode, sized_loader, split_defaults
from qwen_vl_safe._loader.handlers import Item, Loaded
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._pickling import public
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.requests import DEFAULT_LIST_FPS, parse
from qwen_vl_safe.errors import LimitError, RequestError
from qwen_vl_safe.options import Options

Measured = Loaded[Shape]

_STEPS = 1 << 16  # of the search for the share of its area that each item keeps


class Plan(NamedTuple):
    """How one conversation will be loaded."""

    measured: list[Measured]  # where it had to shrink, its items have a ``max_pixels``
    length: int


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
    defaults, others = split_defaults(part_defaults)
    sized = sized_loader(processor, sizing, defaults, options, image_patch_size=image_patch_size)
    if max_tokens is None:
        _refuse_keywords(others)
        batch = [chat.messages for chat in chats_in(conversations, root)]
        measured = sized.loader.measure(sized.items(batch))
    else:
        require_count(max_tokens=max_tokens)
        call = read_call(
            processor, conversations, options=options, sizing=sizing, root=root, **part_defaults
        )
        _refuse_keywords(call.keywords, "padding", "return_tensors")
        plans = plan(call, [max_tokens] * len(call.conversations))
        measured = [each for one in plans for each in one.measured if each.item.kind != "audio"]
    return [_tokens(each.value, sized.loader) for each in measured]


def _refuse_keywords(keywords: dict[str, Any], *allowed: str) -> None:
    if unknown := sorted(keywords.keys() - {*GROUPS.values(), *allowed}):
        raise RequestError(f"count_vision_tokens does not take {', '.join(unknown)}")


def require_count(**values: object) -> None:
    for name, value in values.items():
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
        if value is not None and not is_count:
            raise RequestError(f"{name} must be a whole number above 0, not {value!r:.60}")


def plan(call: Call, limits: Sequence[int | None]) -> list[Plan]:
    """For each conversation, the largest sizes at which it has no more tokens than its limit."""
    loader, model = call.loader, Model(call.processor)
    measured = dropped_together(loader.measure(call.items, report=False))  # loading will report it
    plans = []
    for number, (text, limit) in enumerate(zip(call.render(measured)[1], limits, strict=True)):
        own = [m for m in measured if m.item.place and m.item.place.conversation == number]
        sounds = [m for m in own if m.item.kind == "audio"]
        own = [m for m in own if m.item.kind != "audio"]
        if sounds:
            text = text.replace(call.processor.audio_token, "")
        length = model.length(text, [_timed(m, m.value, model, loader) for m in own if m.value])
        length += sound_tokens(call.processor, sounds)
        if limit is not None and length > limit:
            rest = length - _sum(own, loader)
            own = _shrunk(own, limit - rest, loader)
            if (length := rest + _sum(own, loader)) > limit:
                raise LimitError(
                    f"conversation {number} needs {length:,} tokens with its images and videos at "
                    f"their least sizes, which is above max_tokens ({limit:,})"
                )
        plans.append(Plan(own + sounds, length))
    return plans


def _timed(measured: Measured, shape: Shape, model: Model, loader: Loader) -> Measure:
    times: Sequence[float] = [n / DEFAULT_LIST_FPS for n in range(shape.frames or 0)]
    if shape.frames and model.writes_times and not measured.repairs:  # a placeholder has no source
        times = planned_times(measured.item.part, shape.frames, loader.job(threads=1))
    return Measure(measured.item.kind, shape, times)


def _tokens(shape: Shape | None, loader: Loader) -> int:
    return 0 if shape is None else geometry.token_count(loader.rules, shape, loader.factor)


def _sum(measured: Sequence[Measured], loader: Loader) -> int:
    return sum(_tokens(each.value, loader) for each in measured)


def _shrunk(measured: list[Measured], room: int, loader: Loader) -> list[Measured]:
    """Shrinks every item by the same share of its area, until they fit in ``room`` tokens.

    If they cannot fit, they end at their least sizes.

    The search goes by the sizes that were measured, whose proportions are those of the sources only
    roughly. So its answer is measured again, and is lowered if it was too high.
    """

    def expected(step: int) -> int:
        return sum(_tokens(_expected_shape(m, step / _STEPS, loader), loader) for m in measured)

    target = room
    while True:
        step = max(0, bisect_right(range(_STEPS), target, key=expected) - 1)
        items = [_capped(each, step / _STEPS, loader) for each in measured]
        smaller = loader.measure(items, report=False)
        if step == 0 or _sum(smaller, loader) <= room:
            return smaller
        target = expected(step) - 1


def _cap(measured: Measured, share: float, loader: Loader) -> int | None:
    """The ``max_pixels`` that leaves an item this share of its area; None if it stays as it is."""
    item, shape = measured.item, measured.value
    if shape is None or measured.repairs:
        return None
    sizing, area = parse(item.part, item.kind).sizing, math.prod(shape.size)
    least = sizing.min_pixels or loader.rules.image_min_token_num * loader.factor**2
    cap = math.ceil(max(area * share, least))
    return cap if cap < area and sizing.named_size is None else None


def _capped(measured: Measured, share: float, loader: Loader) -> Item:
    item, cap = measured.item, _cap(measured, share, loader)
    return item if cap is None else item._replace(part={**item.part, "max_pixels": cap})


def _expected_shape(measured: Measured, share: float, loader: Loader) -> Shape | None:
    shape, cap, factor = measured.value, _cap(measured, share, loader), loader.factor
    if shape is None or cap is None:
        return shape
    scale = math.sqrt(cap / math.prod(shape.size))
    sides = (max(factor, geometry.floor_by_factor(side * scale, factor)) for side in shape.size)
    return shape._replace(size=Size(*sides))

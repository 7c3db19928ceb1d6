"""The boxes and points that a record marks on its images, in the forms that Qwen-VL learns."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from qwen_vl_safe._datasets.records import Box, Measure
from qwen_vl_safe._request.geometry import Size

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")  # not the 1 of a prompt's "x1"
_IN_JSON = re.compile(r'\{[^{}]*?"(?:bbox|point)_2d"\s*:\s*\[([^\[\]{}]*)\][^{}]*\}')
_LABEL = re.compile(r'"label"\s*:\s*"([^"]*)"')
_IN_TOKENS = re.compile(
    r"(?:<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>)?<\|box_start\|>([^<]*)<\|box_end\|>"
)
_THOUSANDTHS = Size(1000, 1000)
_QWEN_3_FACTOR = 32


def may_hold_boxes(text: str) -> bool:
    """A quick look, which spares most records the search."""
    return '_2d"' in text or "<|box_start|>" in text


def boxes_in_text(text: str) -> Iterator[Box]:
    found: list[tuple[str, str, Literal["thousandths", "model"]]] = [
        (each[2], each[1] or "", "thousandths") for each in _IN_TOKENS.finditer(text)
    ]
    for each in _IN_JSON.finditer(text):
        found.append((each[1], next(iter(_LABEL.findall(each[0])), ""), "model"))
    for numbers, label, units in found:
        if corners := list(map(float, _NUMBER.findall(numbers))):
            yield Box(corners, label, units)


def boxes_in_objects(objects: Mapping[str, Any]) -> list[tuple[int, Box]]:
    """ms-swift's column: each box, after the number of its image.

    Raises:
        ValueError: The column has another shape.
    """
    try:
        in_shares = objects.get("bbox_type") == "norm1"
        boxes, names = objects["bbox"], objects.get("ref") or []
        images = [*(objects.get("image_id") or []), *[0] * len(boxes)]
        labels = list(map(str, names)) if len(names) == len(boxes) else [""] * len(boxes)
        return [
            (
                int(image),
                Box(list(map(float, box)), label, "shares" if in_shares else "stored pixels"),
            )
            for box, label, image in zip(boxes, labels, images, strict=False)
        ]
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("these are not ms-swift's objects") from error


def is_well_formed(box: Box) -> bool:
    return len(box.corners) in (2, 4) and all(map(math.isfinite, box.corners))


def as_shares(box: Box, image: Measure, factor: int) -> list[float]:
    """The box's corners, as fractions of the image's width and height."""
    sides = _sides(box, image, factor)
    return [value / side for value, side in zip(box.corners, sides, strict=False)]


def oddities(box: Box, image: Measure, factor: int) -> Iterator[str]:
    """What is wrong with a well-formed box, in phrases such as "reaches outside the image"."""
    slack = 0.0005 if box.units == "shares" else 0.5  # labels are often rounded
    limits = zip(box.corners, _sides(box, image, factor), strict=False)
    if any(not -slack <= value <= side + slack for value, side in limits):
        yield "reaches outside the image"
    if len(box.corners) == 4:
        left, top, right, bottom = box.corners
        if left > right or top > bottom:
            yield "is inverted"
        elif left == right or top == bottom:
            yield "has no area"


def _sides(box: Box, image: Measure, factor: int) -> list[int]:
    size = {
        "thousandths": _THOUSANDTHS,
        "shares": Size(1, 1),
        "stored pixels": image.stored_size or image.shape.size,
        "model": _THOUSANDTHS if factor == _QWEN_3_FACTOR else image.shape.size,
    }[box.units]
    return [size.width, size.height] * 2

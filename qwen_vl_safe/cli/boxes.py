"""The boxes and points that a record names, as shares of an image's sides."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe.errors import InvalidElementError, summary_of

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_IN_JSON = re.compile(r'\{[^{}]*?"(?:bbox|point)_2d"\s*:\s*\[([^\[\]{}]*)\][^{}]*\}')
_LABEL = re.compile(r'"label"\s*:\s*"([^"]*)"')
_IN_TOKENS = re.compile(
    r"(?:<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>)?<\|box_start\|>([^<]*)<\|box_end\|>"
)
THOUSANDTHS = Size(1000, 1000)


class Box(NamedTuple):
    corners: list[float]  # x and y of one point, or of two opposite corners
    label: str


def in_text(text: str, json_units: Size) -> Iterator[Box]:
    """Qwen2-VL's tokens are in thousandths. The units of ``bbox_2d`` depend on the model."""
    found = [(each[2], each[1] or "", THOUSANDTHS) for each in _IN_TOKENS.finditer(text)]
    for each in _IN_JSON.finditer(text):
        found.append((each[1], next(iter(_LABEL.findall(each[0])), ""), json_units))
    for numbers, label, units in found:
        if len(values := list(map(float, _NUMBER.findall(numbers)))) in (2, 4):
            yield Box(_shares(values, units), label)


def in_objects(objects: Mapping[str, Any], image: int, stored: Size) -> list[Box]:
    """ms-swift's column, which is in pixels of the stored image unless it says "norm1"."""
    try:
        units = Size(1, 1) if objects.get("bbox_type") == "norm1" else stored
        boxes, names = objects["bbox"], objects.get("ref") or []
        owners = [*(objects.get("image_id") or []), *[0] * len(boxes)]
        return [
            Box(_shares(box, units), str(names[number]) if len(names) == len(boxes) else "")
            for number, box in enumerate(boxes)
            if owners[number] == image
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidElementError(f"its objects are malformed ({summary_of(error)})") from error


def _shares(values: Sequence[float], units: Size) -> list[float]:
    if len(values) not in (2, 4) or any(map(math.isnan, values)):
        raise ValueError("a box must have 2 or 4 numbers")
    sides = (units.width, units.height) * 2
    return [value / side for value, side in zip(values, sides, strict=False)]

"""The boxes and points that a record marks on its images, and where they lie once it is loaded."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from qwen_vl_safe._records.cells import Fields, as_list, decoded, json_text
from qwen_vl_safe._records.record import Box, Objects, Record, RefusedError, Turn
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation

NAME_TAG, BOX_TAG = "<ref-object>", "<bbox>"

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")  # not the 1 of a prompt's "x1"
_IN_JSON = re.compile(
    r"""\{[^{}]*?["'](?:bbox_2d|point_2d|bbox|coordinate)["']\s*:\s*\[([^\[\]{}]*)\][^{}]*\}"""
)
_LABEL = re.compile(r'"label"\s*:\s*"([^"]*)"')
_IN_TOKENS = re.compile(
    r"(?:(?:<\|object_ref_start\|>|<ref>)([^<]*)(?:<\|object_ref_end\|>|</ref>))?"
    r"(?:<\|box_start\|>|<box>)([^<]*)(?:<\|box_end\|>|</box>)"
)
_A_NUMBER = r"\d{1,5}(?:\.\d+)?"
# Two numbers in brackets, four in a row, or an x with its value, however a dataset writes them.
_ANY_POSITION = re.compile(
    rf"[\[(]\s*{_A_NUMBER}\s*,\s*{_A_NUMBER}\s*[\])]|(?:{_A_NUMBER}[,\s]{{1,4}}){{3}}\d"
    r"|\b(?:x_?(?:1|min)?|left)\W{0,2}[=:]\W{0,2}\d|<\|box_start\|>|<(?:point|bbox|box)>\W{0,2}\d"
)
_SWIFTS_KEYS = {"ref", "bbox", "bbox_type", "image_id"}
_BEARS_ON_BOXES = re.compile(r"b?box_(type|format|mode)|image_(ids|index|indices|idx)")
_THOUSANDTHS, _WHOLE = Size(1000, 1000), Size(1, 1)


class BoxSpace(NamedTuple):
    """What the units of a box depend on."""

    size: Size  # as the model gets the image
    model_units: Size  # what the model's own numbers run up to, in that image
    stored_size: Size | None = None
    turn: Orientation = UPRIGHT  # from the stored image to the model's


def objects_in(row: Fields, turns: list[Turn]) -> Objects | None:
    """ms-swift's ``objects``. Other datasets use that name too, so only tags make it binding."""
    for turn in turns:
        elsewhere = [turn.reasoning or "", *(repr(call.arguments) for call in turn.calls)]
        if _has_tags("\n".join(elsewhere)):
            raise RefusedError(
                f"{BOX_TAG} and {NAME_TAG} are filled in only in a turn's text, and not in a tool "
                "call or in reasoning; write the values there"
            )
    column = row.peek("objects")
    if column is None:
        if has_object_tags(turn for turn in turns if turn.role == "assistant"):
            raise RefusedError(
                f"an answer has {BOX_TAG} or {NAME_TAG}, and there are no 'objects' to fill in"
            )
        return None
    images = sum(each.kind == "image" for turn in turns for each in turn.media)
    if not has_object_tags(turns):
        return _for_looking_at(column.value, images)
    objects = read_objects(column.value, images)
    for key in _other_keys(row, column.value):
        if _BEARS_ON_BOXES.fullmatch(key):
            raise RefusedError(
                f"{key!r} may change what the boxes mean; 'objects' has 'bbox_type' and 'image_id'"
            )
    for tag, given in ((NAME_TAG, objects.names), (BOX_TAG, objects.boxes)):
        tags = sum(turn.text.count(tag) for turn in turns)
        if tags > len(given) or (tag == BOX_TAG and tags < len(given)):
            raise RefusedError(
                f"{tags} {tag} tags for {len(given)} in 'objects'; give each one tag",
                "tag_mismatch",
            )
    if not all(map(is_well_formed, objects.boxes)):
        raise RefusedError("a box in 'objects' is not 2 or 4 numbers")
    if not all(0 <= box.image < images for box in objects.boxes):
        raise RefusedError(f"a box in 'objects' has an 'image_id' past its {images} images")
    row.take("objects")
    return objects


def _other_keys(row: Fields, objects: object) -> list[str]:
    inner = decoded(objects)
    own = [cell.key for cell in Fields(inner).unread()] if isinstance(inner, Mapping) else []
    return [*(cell.key for cell in row.unread()), *(key for key in own if key not in _SWIFTS_KEYS)]


def has_object_tags(turns: Iterable[Turn]) -> bool:
    """A ``<bbox>`` that is closed has its numbers already."""
    return _has_tags("\n".join(turn.text for turn in turns))


def _has_tags(text: str) -> bool:
    return NAME_TAG in text or text.count(BOX_TAG) > text.count("</bbox>")


def _for_looking_at(value: object, images: int) -> Objects | None:
    """Boxes that no tag asks for are still drawn and checked, if they have ms-swift's form."""
    if not (isinstance(value, Mapping) and value.keys() <= _SWIFTS_KEYS):
        return None
    try:
        boxes = read_objects(value, images).boxes
    except RefusedError:  # the column is listed as not read
        return None
    return Objects([], [box for box in boxes if is_well_formed(box) and 0 <= box.image < images])


def read_objects(value: object, images: int) -> Objects:
    objects = decoded(value)
    refusal = RefusedError(
        "its 'objects' are not in ms-swift's form: 'ref' lists names, 'bbox' lists of numbers, "
        "and 'bbox_type' is 'real' or 'norm1'"
    )
    if not isinstance(objects, Mapping) or objects.get("bbox_type") not in (None, "real", "norm1"):
        raise refusal
    names = [str(name) for name in as_list(objects.get("ref")) or ()]
    listed = as_list(objects.get("bbox")) or ()
    owners = [*(as_list(objects.get("image_id")) or ()), *[0] * len(listed)]
    labels = names if len(names) == len(listed) else [""] * len(listed)
    boxes = []
    for given, label, owner in zip(listed, labels, owners, strict=False):
        try:
            corners = [float(str(each)) for each in as_list(given) or [given]]
            image = int(str(owner))
        except ValueError as error:
            raise refusal from error
        image += images * (image < 0)  # ms-swift counts from the end too
        if objects.get("bbox_type") == "norm1":
            boxes.append(Box(corners, label, "shares", image))
        else:
            boxes.append(Box(corners, label, "stored pixels", image))
    return Objects(names, boxes)


def boxes_in_texts(texts: Iterable[tuple[str, int]]) -> Iterator[Box]:
    """The boxes in each turn's text, which comes with the number of images up to its end.

    A text does not say which image a box is on, so it goes on the last one.
    """
    for text, images in texts:
        image = max(images, 1) - 1
        if "box" in text:
            for found in _IN_TOKENS.finditer(text):
                yield from _box(found[2], Box([], found[1] or "", "thousandths", image))
        if "box" in text or "_2d" in text or "coordinate" in text:
            for found in _IN_JSON.finditer(text):
                label = next(iter(_LABEL.findall(found[0])), "")
                yield from _box(found[1], Box([], label, "model", image))


def _box(numbers: str, like: Box) -> Iterator[Box]:
    corners = list(map(float, _NUMBER.findall(numbers)))
    if corners:
        yield like._replace(corners=corners)


def _texts_of(record: Record) -> Iterator[tuple[str, int]]:
    images = 0
    for turn in record.turns:
        images += sum(each.kind == "image" for each in turn.media)
        calls = [json_text(call.arguments, "a tool call") for call in turn.calls]
        yield "\n".join([turn.reasoning or "", turn.text, *calls]), images


def boxes_of(record: Record) -> list[Box]:
    filled_in = record.objects.boxes if record.objects else []
    return [*filter(is_well_formed, boxes_in_texts(_texts_of(record))), *filled_in]


def images_with_positions(record: Record) -> int:
    """How many of the first images the text may give positions in. It errs towards more."""
    counts = [images for text, images in _texts_of(record) if _ANY_POSITION.search(text)]
    return max([1, *counts]) if counts else 0


def is_well_formed(box: Box) -> bool:
    return len(box.corners) in (2, 4) and all(map(math.isfinite, box.corners))


def as_shares(box: Box, frame: BoxSpace) -> list[float]:
    """The box's corners, as fractions of the width and height of the image that the model gets."""
    shares = [value / side for value, side in zip(box.corners, _sides(box, frame), strict=False)]
    if box.units in ("thousandths", "model") or frame.turn == UPRIGHT:
        return shares
    xs, ys = shares[::2], shares[1::2]
    if frame.turn.transpose:
        xs, ys = ys, xs
    if frame.turn.flip_columns:
        xs = [1 - x for x in reversed(xs)]
    if frame.turn.flip_rows:
        ys = [1 - y for y in reversed(ys)]
    return [value for corner in zip(xs, ys, strict=True) for value in corner]


def in_model_units(box: Box, frame: BoxSpace) -> list[int]:
    sides = [frame.model_units.width, frame.model_units.height] * 2
    return [round(share * side) for share, side in zip(as_shares(box, frame), sides, strict=False)]


def lowest_stored_row(box: Box, frame: BoxSpace) -> float:
    """How far down the stored image the box reaches, from 0 to 1. A cut file lacks the end."""
    shares = as_shares(box, frame)
    if frame.turn.transpose:
        along, is_flipped = shares[::2], frame.turn.flip_columns
    else:
        along, is_flipped = shares[1::2], frame.turn.flip_rows
    return 1 - min(along) if is_flipped else max(along)


def oddities(box: Box, frame: BoxSpace) -> Iterator[str]:
    """What is wrong with a well-formed box, in phrases such as "reaches outside the image"."""
    slack = 0.0005 if box.units == "shares" else 0.5  # labels are often rounded
    limits = zip(box.corners, _sides(box, frame), strict=False)
    if any(not -slack <= value <= side + slack for value, side in limits):
        yield "reaches outside the image"
    if len(box.corners) == 4:
        left, top, right, bottom = box.corners
        if left > right or top > bottom:
            yield "is inverted"
        elif left == right or top == bottom:
            yield "has no area"


def _sides(box: Box, frame: BoxSpace) -> list[int]:
    size = {
        "thousandths": _THOUSANDTHS,
        "shares": _WHOLE,
        "stored pixels": frame.stored_size or frame.size,
        "model": frame.model_units,
    }[box.units]
    return [size.width, size.height] * 2

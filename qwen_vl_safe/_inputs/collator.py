"""Joins samples from ``prepare_inputs`` into a batch: padded rows, or one row without padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import pad
from torch.utils.data import get_worker_info

from qwen_vl_safe._inputs.budget import require_count
from qwen_vl_safe._inputs.compact import PIXEL_KEYS, CompactPixels, is_compact
from qwen_vl_safe._inputs.labels import IGNORED
from qwen_vl_safe._inputs.positions import require_packable, rope_positions, separators
from qwen_vl_safe._inputs.sizing import patch_geometry
from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

if TYPE_CHECKING:
    from transformers import BatchFeature

Sample = Mapping[str, Any]
Row = dict[str, torch.Tensor]  # one conversation's values for each token, in the last dimension

_POSITIONS = "position_ids"
_PER_TOKEN = ("input_ids", "attention_mask", "labels", "mm_token_type_ids", "token_type_ids")
_SOUND_KEYS = ("input_features", "feature_attention_mask")  # time is their last dimension
_PER_ITEM = (
    *(*PIXEL_KEYS, *_SOUND_KEYS, "image_grid_thw", "video_grid_thw"),
    *("second_per_grid_ts", "video_second_per_grid"),
)


@public
class Collator:
    """Batches samples from ``prepare_inputs``, with or without images and videos.

    Values for each token are padded, on the tokenizer's ``padding_side``. Patches, grids and rates
    are joined in order, and so are the features of sound, padded to the longest. A key of your
    own is padded with 0 if it has the shape of ``input_ids``, and is otherwise gathered into a
    tensor or a list.

    Args:
        processor: The one that made the samples.
        config: The model's, which ``padding_free`` needs.
        padding_free: Give one row, with positions by which no sample sees another.
        pad_to_multiple_of: Pad the rows, or that one row, to a multiple of so many tokens.
        blank_image: Give a batch without images or videos a small image that no sample sees. Under
            FSDP and ZeRO-3, a rank that skips the vision tower leaves the others waiting.

    Raises:
        RequestError: The processor has no tokenizer with a pad token, or ``padding_free`` cannot
            keep this model's samples apart.
    """

    # For a pickle that is older than these settings.
    config: Any = None
    padding_free = blank_image = False
    pad_to_multiple_of: int | None = None

    def __init__(
        self,
        processor: Any,
        *,
        config: Any = None,
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        blank_image: bool = False,
    ) -> None:
        if getattr(getattr(processor, "tokenizer", None), "pad_token_id", None) is None:
            raise RequestError("Collator needs a processor whose tokenizer has a pad token")
        require_count(pad_to_multiple_of=pad_to_multiple_of)
        if padding_free:
            require_packable(config)
        self.processor, self.config, self.padding_free = processor, config, padding_free
        self.pad_to_multiple_of, self.blank_image = pad_to_multiple_of, blank_image

    def __call__(self, samples: Sequence[Sample | Sequence[Sample]]) -> BatchFeature:
        """One batch of tensors. The samples are not changed.

        Args:
            samples: Results of ``prepare_inputs``, each for one conversation or several; or packs,
                which are lists of them.

        Raises:
            RequestError: There are no samples, one has no ``input_ids``, or only some have labels
                or compact pixels.
        """
        from transformers import BatchFeature

        flat = _unpacked(samples)
        keys = list(dict.fromkeys(key for sample in flat for key in sample))
        per_token = [key for key in keys if _is_per_token(key, flat)]
        batch = {key: _batched(key, flat) for key in keys if key not in per_token}
        blank = self._blank if self.blank_image and not any(map(_has_media, flat)) else {}
        per_token += [key for key in blank if key in _PER_TOKEN and key not in per_token]
        rows = [row for sample in flat for row in _rows(sample, per_token)]
        if self.padding_free:
            batch |= self._in_one_row(rows, blank, batch)
        else:
            batch |= self._padded(_with_alike_positions(rows, flat), blank)
        batch |= {key: value.clone() for key, value in blank.items() if key in _PER_ITEM}
        return BatchFeature({key: batch[key] for key in (*keys, *batch) if key in batch})

    @cached_property
    def _blank(self) -> dict[str, torch.Tensor]:
        side = 2 * int(np.prod(patch_geometry(self.processor)))
        text = f"<|vision_start|>{self.processor.image_token}<|vision_end|>"
        image = Image.new("RGB", (side, side))
        return dict(
            self.processor(text=[text], images=[image], do_resize=False, return_tensors="pt")
        )

    def _filler(self, like: Row, tokens: Mapping[str, torch.Tensor] | int) -> Row:
        """Tokens that are neither seen nor learned: either pads, or the blank image's tokens."""
        length = tokens if isinstance(tokens, int) else tokens["input_ids"].shape[-1]
        values = {"input_ids": self.processor.tokenizer.pad_token_id, "labels": IGNORED}
        row = {k: v.new_full((*v.shape[:-1], length), values.get(k, 0)) for k, v in like.items()}
        if isinstance(tokens, int):
            return row
        return row | {k: tokens[k][0] for k in row.keys() & tokens.keys() - {"attention_mask"}}

    def _gap(self, length: int) -> int:
        return -length % (self.pad_to_multiple_of or 1)

    def _padded(self, rows: list[Row], blank: Sample) -> dict[str, torch.Tensor]:
        on_the_left = self.processor.tokenizer.padding_side == "left"
        if blank:
            shortest = min(range(len(rows)), key=lambda number: _length(rows[number]))
            # Behind the text nothing can see it, but a prompt for ``generate`` must come last.
            pair = [rows[shortest], self._filler(rows[0], blank)]
            in_front = on_the_left and "labels" not in rows[0]
            rows[shortest] = _chained(pair[::-1] if in_front else pair)
        width = max(map(_length, rows))
        width += self._gap(width)
        pairs = ([row, self._filler(row, width - _length(row))] for row in rows)
        padded = [_chained(pair[::-1] if on_the_left else pair) for pair in pairs]
        return {key: torch.stack([row[key] for row in padded], dim=-2) for key in padded[0]}

    def _in_one_row(self, rows: list[Row], blank: Sample, media: Sample) -> dict[str, Any]:
        rows = [_without_padding(row) for row in rows]
        tensors = {key: value for key, value in media.items() if isinstance(value, torch.Tensor)}
        positions = rope_positions(self.config, [row["input_ids"] for row in rows], tensors)
        for row, own in zip(rows, positions, strict=True):
            row[_POSITIONS] = _in_four_rows(row.get(_POSITIONS, own))
            if "labels" in row:  # or the sample before would be taught this one's first token
                row["labels"] = torch.cat([row["labels"].new_tensor([IGNORED]), row["labels"][1:]])
        extras = [self._filler(rows[0], blank)] if blank else []
        if gap := self._gap(sum(map(_length, rows + extras))):
            extras.append(self._filler(rows[0], gap))
        rows += [row | {_POSITIONS: _in_four_rows(torch.arange(_length(row)))} for row in extras]
        joined = {key: value.unsqueeze(-2) for key, value in _chained(rows).items()}
        return joined | separators(self.config, list(map(_length, rows)))


def _unpacked(samples: Sequence[Sample | Sequence[Sample]]) -> list[Sample]:
    flat = [each for item in samples for each in (item if isinstance(item, Sequence) else [item])]
    if not flat or not all(isinstance(each, Mapping) and "input_ids" in each for each in flat):
        raise RequestError("Collator takes a list of samples from prepare_inputs")
    if len({"labels" in sample for sample in flat}) > 1:
        raise RequestError("some samples have labels and some do not")
    return flat


def _has_media(sample: Sample) -> bool:
    return any(sample.get(key) is not None for key in PIXEL_KEYS)


def _is_per_token(key: str, samples: Sequence[Sample]) -> bool:
    if key in (*_PER_TOKEN, _POSITIONS, *_PER_ITEM):
        return key not in _PER_ITEM
    shapes = [
        (getattr(sample[key], "shape", None), getattr(sample["input_ids"], "shape", ()))
        for sample in samples
        if sample.get(key) is not None
    ]
    return bool(shapes) and all(own == of_ids for own, of_ids in shapes)


def _rows(sample: Sample, keys: Sequence[str]) -> list[Row]:
    rows = [{"input_ids": ids} for ids in _split(sample["input_ids"])]
    for key in keys:
        if (value := sample.get(key)) is not None:
            values = _split_positions(value, len(rows)) if key == _POSITIONS else _split(value)
        elif key != _POSITIONS:
            filler = {"attention_mask": 1, "labels": IGNORED}.get(key, 0)
            values = [torch.full_like(row["input_ids"], filler) for row in rows]
        else:
            continue
        if [each.shape[-1] for each in values] != list(map(_length, rows)):
            raise RequestError(f"a sample's {key} does not have one value for each token")
        for row, each in zip(rows, values, strict=True):
            row[key] = each
    return rows


def _split(value: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(row) for row in (value if np.ndim(value[0]) else [value])]


def _split_positions(value: Any, rows: int) -> list[torch.Tensor]:
    """A sample's ``position_ids``, row by row.

    M-RoPE positions have their 3 or 4 axes in front of the rows, and may lack the dimension of a
    single row.
    """
    positions = _tensor(value)
    if positions.ndim == 3:
        return list(positions.unbind(1))
    return [positions] if positions.ndim == 2 and len(positions) != rows else _split(positions)


def _with_alike_positions(rows: list[Row], samples: Sequence[Sample]) -> list[Row]:
    """Gives every row positions with the same number of axes, if any sample has positions."""
    if not (shapes := [row[_POSITIONS].shape[:-1] for row in rows if _POSITIONS in row]):
        return rows
    if any(_has_media(sample) and sample.get(_POSITIONS) is None for sample in samples):
        raise RequestError("some samples have position_ids, and one with media has none")
    for row in rows:
        own = row.setdefault(_POSITIONS, torch.arange(_length(row)))
        if own.shape[:-1] != max(shapes):
            row[_POSITIONS] = _in_four_rows(own)[-max(shapes)[0] :]
    return rows


def _in_four_rows(positions: torch.Tensor) -> torch.Tensor:
    count = torch.arange(positions.shape[-1])
    return torch.cat(
        [count[None], positions.expand(3, -1) if positions.ndim == 1 else positions[-3:]]
    )


def _length(row: Row) -> int:
    return len(row["input_ids"])


def _chained(rows: Sequence[Row]) -> Row:
    return {key: torch.cat([row[key] for row in rows], dim=-1) for key in rows[0]}


def _without_padding(row: Row) -> Row:
    real = row.get("attention_mask", torch.ones(_length(row))) > 0
    return {key: value[..., real] for key, value in row.items() if key != "attention_mask"}


def _batched(key: str, samples: Sequence[Sample]) -> Any:
    values: list[Any] = [sample.get(key) for sample in samples]
    if key in _PER_ITEM and (tensors := [_tensor(each) for each in values if each is not None]):
        if key in _SOUND_KEYS:
            longest = max(each.shape[-1] for each in tensors)
            tensors = [pad(each, (0, longest - each.shape[-1])) for each in tensors]
        return _joined_pixels(tensors) if key in PIXEL_KEYS else torch.cat(tensors)
    numeric = all(isinstance(value, (Number, torch.Tensor)) for value in values)
    if numeric and len({np.shape(value) for value in values}) == 1:
        return torch.stack([torch.as_tensor(value) for value in values])
    return values


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, list) and value and isinstance(value[0], (torch.Tensor, np.ndarray)):
        return torch.stack([torch.as_tensor(each) for each in value])
    return torch.as_tensor(value)


def _joined_pixels(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(kinds := set(map(is_compact, tensors))) > 1:
        raise RequestError("some samples have compact pixels and some do not")
    if not kinds.pop():
        return _joined(tensors)
    plain = [each.as_subclass(torch.Tensor).to(torch.uint8) for each in tensors]
    return _joined(plain).as_subclass(CompactPixels)


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Joins tensors. In a worker it writes straight into shared memory, which spares a copy."""
    first = tensors[0]
    are_alike = len({(each.dtype, each.shape[1:], each.device) for each in tensors}) == 1
    if get_worker_info() is None or not (are_alike and first.is_cpu and first.numel()):
        return first if len(tensors) == 1 else torch.cat(tensors)
    size = sum(each.nbytes for each in tensors)
    storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
    out = first.new_empty(0).set_(storage).view(-1, *first.shape[1:])
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":  # type: ignore[no-untyped-call]
        return torch.cat(tensors, out=out)
    # Through its mapping, each page would cost a fault and be cleared before it is written.
    with open(storage._get_shared_fd(), "wb", closefd=False) as file:
        file.seek(0)
        file.writelines(each.contiguous().view(torch.uint8).numpy().data for each in tensors)
    return out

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

from qwen_vl_safe._inputs.compact import PIXEL_KEYS, CompactPixels, is_compact
from qwen_vl_safe._inputs.labels import IGNORED
from qwen_vl_safe._inputs.positions import (
    mixes_images_and_videos,
    require_packable,
    rope_positions,
    sees_masked_tokens_of_lone_row,
    separators,
)
from qwen_vl_safe._inputs.sizing import require_count
from qwen_vl_safe._models.known import family_if_known, family_of
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

if TYPE_CHECKING:
    from transformers import BatchFeature

Sample = Mapping[str, Any]
# One conversation's values for each token, in the last dimension.
TokenRow = dict[str, torch.Tensor]

_POSITIONS = "position_ids"
_SOUND_OF_VIDEO = "use_audio_in_video"
_IMAGES, _VIDEOS, _SOUNDS = (*PIXEL_KEYS, "input_features")
_PER_TOKEN = ("input_ids", "attention_mask", "labels", "mm_token_type_ids", "token_type_ids")
_SOUND_KEYS = (_SOUNDS, "feature_attention_mask")  # time is their last dimension
_PER_ITEM = (
    *(*PIXEL_KEYS, *_SOUND_KEYS, "image_grid_thw", "video_grid_thw"),
    *("second_per_grid_ts", "video_second_per_grid"),
)
_VIDEO_TOKEN_TYPE = 2
_BLANK_SECONDS = 0.2


@public
class Collator:
    """Batches samples from ``prepare_inputs``, with or without images and videos.

    Values for each token are padded, on the tokenizer's ``padding_side``; prompts for ``generate``
    are always padded on the left. Patches, grids and rates
    are joined in order, and so are the features of sound, padded to the longest. A key of your
    own is padded with 0 if it has the shape of ``input_ids``, and is otherwise gathered into a
    tensor or a list. A batch whose videos have their sound carries ``use_audio_in_video=True``.

    Args:
        processor: The one that made the samples.
        config: The model's, which ``padding_free`` needs.
        padding_free: Give one row, with positions by which no sample sees another.
        pad_to_multiple_of: Pad the rows, or that one row, to a multiple of so many tokens.
        blank_image: Add a small image, video and, for an Omni model, sound to a batch that lacks
            that kind. No sample sees them. Under DDP, FSDP and ZeRO-3, a rank that runs a tower
            less often than the others leaves them waiting.

    Raises:
        RequestError: The processor has no tokenizer with a pad token, or ``padding_free`` cannot
            give this model the loss of a padded batch.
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
        self.processor, self.config, self.padding_free = processor, config, padding_free
        self.pad_to_multiple_of, self.blank_image = pad_to_multiple_of, blank_image
        if padding_free:
            self._require_packable()

    def __call__(self, samples: Sequence[Sample | Sequence[Sample]]) -> BatchFeature:
        """One batch of tensors. The samples are not changed.

        Args:
            samples: Results of ``prepare_inputs``, each for one conversation or several; or packs,
                which are lists of them.

        Raises:
            RequestError: There are no samples, one has no ``input_ids``, or only some have labels,
                compact pixels or the sound of their videos.
        """
        from transformers import BatchFeature

        flat = _unpacked(samples)
        keys = list(dict.fromkeys(key for sample in flat for key in sample))
        keys = [key for key in keys if key != _SOUND_OF_VIDEO]
        per_token = [key for key in keys if _is_per_token(key, flat)]
        batch = {key: _batched(key, flat) for key in keys if key not in per_token}
        blanks = self._blanks_for(flat)
        if blanks and not any(map(_has_media, flat)):  # the model wants token types with media
            per_token += [key for key in blanks[0] if key in _PER_TOKEN and key not in per_token]
        rows = [row for sample in flat for row in _rows(sample, per_token)]
        if self.padding_free:
            batch |= self._in_one_row(rows, blanks, batch)
        else:
            batch |= self._padded(_with_alike_positions(rows, flat), blanks)
        if _videos_have_sound(flat):
            batch[_SOUND_OF_VIDEO] = True
        return BatchFeature({key: batch[key] for key in (*keys, *batch) if key in batch})

    def _require_packable(self) -> None:
        with_fillers = self.blank_image or (self.pad_to_multiple_of or 1) > 1
        require_packable(self.config, with_fillers=with_fillers)

    def _blanks_for(self, samples: Sequence[Sample]) -> list[Sample]:
        """A blank of each kind that the samples lack, since a tower runs once for each kind.

        The model computes no positions for a blank, so it must never share a kind with real items:
        they would be given its grid or length.
        """
        if not self.blank_image:
            return []
        lacking = [kind for kind in self._blanks if all(s.get(kind) is None for s in samples)]
        if not mixes_images_and_videos(self.processor, self.config):
            left_out = PIXEL_KEYS if any(map(_has_media, samples)) else (_VIDEOS,)
            lacking = [kind for kind in lacking if kind not in left_out]
        return [self._blanks[kind] for kind in lacking]

    @cached_property
    def _blanks(self) -> dict[str, Sample]:
        image = _blank_image(self.processor)
        blanks = {_IMAGES: image, _VIDEOS: _as_video(image, self.processor)}
        if family_of(self.processor).hearing is not None:
            blanks[_SOUNDS] = _blank_sound(self.processor)
        return blanks

    def _filler(self, like: TokenRow, tokens: Mapping[str, torch.Tensor] | int) -> TokenRow:
        """Tokens that are neither seen nor learned: either pads, or a blank's tokens."""
        length = tokens if isinstance(tokens, int) else tokens["input_ids"].shape[-1]
        values = {"input_ids": self.processor.tokenizer.pad_token_id, "labels": IGNORED}
        row = {k: v.new_full((*v.shape[:-1], length), values.get(k, 0)) for k, v in like.items()}
        if isinstance(tokens, int):
            return row
        return row | {k: tokens[k][0] for k in row.keys() & tokens.keys() - {"attention_mask"}}

    def _gap(self, length: int) -> int:
        return -length % (self.pad_to_multiple_of or 1)

    def _padded(self, rows: list[TokenRow], blanks: list[Sample]) -> dict[str, torch.Tensor]:
        on_the_left = self.processor.tokenizer.padding_side == "left"
        if "labels" not in rows[0] and all(map(self._awaits_an_answer, rows)):
            rows, on_the_left = [_with_padding_in_front(row) for row in rows], True
        # Behind the text nothing can see a filler, but a prompt for ``generate`` must come last.
        is_prompt = on_the_left and "labels" not in rows[0]
        if len(rows) == 1 and self._would_see_fillers(rows[0], blanks, on_the_left):
            if is_prompt:
                return _bare_prompt(rows[0], blanks)
            rows, on_the_left = [_with_padding_behind(rows[0])], False
        if blanks:
            shortest = min(range(len(rows)), key=lambda number: _length(rows[number]))
            fillers = [self._filler(rows[0], blank) for blank in blanks]
            pair = [rows[shortest], _chained(fillers)]
            rows[shortest] = _chained(pair[::-1] if is_prompt else pair)
        width = max(map(_length, rows))
        width += self._gap(width)
        pairs = ([row, self._filler(row, width - _length(row))] for row in rows)
        padded = [_chained(pair[::-1] if on_the_left else pair) for pair in pairs]
        return _stacked(padded) | _media_of(blanks)

    def _awaits_an_answer(self, row: TokenRow) -> bool:
        """Whether its last turn is open, for ``generate`` to go on with."""
        family = family_if_known(self.processor)
        if family is None:  # plain padding needs only a tokenizer, which then names the side
            return False
        start, end = self.processor.tokenizer.convert_tokens_to_ids([*family.markup[:2]])
        ids = _without_padding(row)["input_ids"]
        markers = ids[(ids == start) | (ids == end)]
        return len(markers) > 0 and bool(markers[-1] == start)

    def _would_see_fillers(
        self, lone_row: TokenRow, blanks: list[Sample], on_the_left: bool
    ) -> bool:
        gets_fillers = on_the_left and (blanks or self._gap(_length(lone_row)))
        if not (gets_fillers or _leading_pads(lone_row)):
            return False
        return sees_masked_tokens_of_lone_row(self.processor, self.config)

    def _in_one_row(
        self, rows: list[TokenRow], blanks: list[Sample], media: Sample
    ) -> dict[str, Any]:
        self._require_packable()  # again, since a trainer may have changed the config
        rows = [_without_padding(row) for row in rows]
        tensors = {key: value for key, value in media.items() if isinstance(value, torch.Tensor)}
        positions = rope_positions(self.config, [row["input_ids"] for row in rows], tensors)
        for row, own in zip(rows, positions, strict=True):
            row[_POSITIONS] = _in_four_rows(row.get(_POSITIONS, own))
            if "labels" in row:  # or the sample before would be taught this one's first token
                row["labels"] = torch.cat([row["labels"].new_tensor([IGNORED]), row["labels"][1:]])
        extras = [self._filler(rows[0], blank) for blank in blanks]
        if gap := self._gap(sum(map(_length, rows + extras))):
            extras.append(self._filler(rows[0], gap))
        rows += [row | {_POSITIONS: _in_four_rows(torch.arange(_length(row)))} for row in extras]
        lengths = list(map(_length, rows))
        apart = separators(self.config, lengths, with_fillers=bool(extras))
        return _stacked([_chained(rows)]) | apart | _media_of(blanks)


def _blank_image(processor: Any) -> Sample:
    side = 2 * Model(processor).factor
    start = getattr(processor, "vision_bos_token", "<|vision_start|>")
    end = getattr(processor, "vision_eos_token", "<|vision_end|>")
    text = start + processor.image_token + end
    image = Image.new("RGB", (side, side))
    return dict(processor(text=[text], images=[image], do_resize=False, return_tensors="pt"))


def _as_video(image: Sample, processor: Any) -> Sample:
    """An image's patches are those of a video of one step."""
    image_id, video_id = processor.tokenizer.convert_tokens_to_ids(
        [processor.image_token, processor.video_token]
    )
    is_patch = image["input_ids"] == image_id
    video = {key: value for key, value in image.items() if key in _PER_TOKEN}
    video["input_ids"] = image["input_ids"].masked_fill(is_patch, video_id)
    if "mm_token_type_ids" in video:
        video["mm_token_type_ids"] = video["mm_token_type_ids"] * _VIDEO_TOKEN_TYPE
    return video | {_VIDEOS: image[_IMAGES], "video_grid_thw": image["image_grid_thw"]}


def _blank_sound(processor: Any) -> Sample:
    text = processor.audio_bos_token + processor.audio_token + processor.audio_eos_token
    length = round(_BLANK_SECONDS * processor.feature_extractor.sampling_rate)
    sound = dict(processor(text=[text], audio=[np.zeros(length, np.float32)], return_tensors="pt"))
    frames = int(sound["feature_attention_mask"].sum())  # the processor may pad them to minutes
    return sound | {key: sound[key][..., :frames].clone() for key in _SOUND_KEYS}


def _media_of(blanks: Sequence[Sample]) -> dict[str, torch.Tensor]:
    return {key: blank[key].clone() for blank in blanks for key in blank if key in _PER_ITEM}


def _bare_prompt(row: TokenRow, blanks: Sequence[Sample]) -> dict[str, torch.Tensor]:
    """A lone prompt without fillers, for a model that would see them."""
    has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
    if blanks and has_peers and torch.distributed.get_world_size() > 1:
        raise RequestError(
            "on this transformers, Qwen3.5 would see a blank in front of a lone prompt. Upgrade "
            "transformers or batch several prompts; for another model, pass config=model.config."
        )
    start = _leading_pads(row)
    return _stacked([{key: value[..., start:] for key, value in row.items()}])


def _videos_have_sound(samples: Sequence[Sample]) -> bool:
    """The model takes one answer for the whole batch, and lays out its positions by it."""
    answers = {bool(s.get(_SOUND_OF_VIDEO)) for s in samples if s.get(_VIDEOS) is not None}
    if len(answers) > 1:
        raise RequestError(
            "some videos have their sound and some do not, and a model takes one "
            f"{_SOUND_OF_VIDEO} for the whole batch; prepare all samples with the same"
        )
    return True in answers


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


def _rows(sample: Sample, keys: Sequence[str]) -> list[TokenRow]:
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


def _with_alike_positions(rows: list[TokenRow], samples: Sequence[Sample]) -> list[TokenRow]:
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


def _length(row: TokenRow) -> int:
    return len(row["input_ids"])


def _chained(rows: Sequence[TokenRow]) -> TokenRow:
    return {key: torch.cat([row[key] for row in rows], dim=-1) for key in rows[0]}


def _stacked(rows: Sequence[TokenRow]) -> dict[str, torch.Tensor]:
    return {key: torch.stack([row[key] for row in rows], dim=-2) for key in rows[0]}


def _leading_pads(row: TokenRow) -> int:
    if "attention_mask" not in row:
        return 0
    return int((row["attention_mask"].cumsum(0) == 0).sum())


def _with_padding_behind(row: TokenRow) -> TokenRow:
    pads = _leading_pads(row)
    return {key: value.roll(-pads, dims=-1) for key, value in row.items()}


def _with_padding_in_front(row: TokenRow) -> TokenRow:
    pads = _leading_pads({key: value.flip(-1) for key, value in row.items()})
    return {key: value.roll(pads, dims=-1) for key, value in row.items()}


def _without_padding(row: TokenRow) -> TokenRow:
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

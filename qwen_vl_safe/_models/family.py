"""``Family``: all that differs between the models that this package prepares inputs for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qwen_vl_safe._request.geometry import ProcessorRules, Size

Processor = Any  # transformers has no type with the parts that a vision processor has

_THOUSANDTHS = Size(1000, 1000)


class Markup(NamedTuple):
    """How a family's text marks things. Each ``{}`` stands for what is marked."""

    turn_start: str
    turn_end: str
    answer_header: str  # what follows ``turn_start`` in an answer, and is not learned
    object_name: str
    box: str
    reasoning: str
    tool_call: str
    tool_result: str


class VideoText(NamedTuple):
    """What a processor writes into the text for a video, besides its pad tokens."""

    slot: str  # what the template writes for a video
    step: Callable[[Sequence[float]], str]  # from its frames' times; with one pad token


class Hearing(NamedTuple):
    """How a family takes sound."""

    tokens: Callable[[Processor, int], int]  # for so many frames of the spectrogram
    cuts_long_sound: bool  # to the feature extractor's window, which it pads all sound to
    tokens_around_a_videos: int = 2


@dataclass(frozen=True)
class Family:
    name: str
    processor_class: str
    model_types: tuple[str, ...]
    patch_size: int  # of the released models
    markup: Markup
    # The processor's sizes and sampling. It is given the family, whether those rather than
    # upstream's are asked for, and the call's keywords for videos.
    rules: Callable[[Processor, Family, bool, Mapping[str, object]], ProcessorRules]
    budget_is_per_clip: bool = False  # a video's pixels are counted over all its frames
    boxes_are_in_pixels: bool = False  # of the resized image; if not, in thousandths of it
    video_text: VideoText | None = None
    hearing: Hearing | None = None
    template_mark: str = ""  # tells its processor from that of an earlier family of its class
    packs: bool = False  # the tests show one row of samples to give the padded batch's gradients
    has_linear_attention: bool = False
    types_with_experts: tuple[str, ...] = ()
    mixes_images_and_videos_from: int = 4  # the major version of transformers

    def box_units(self, size: Size) -> Size:
        """What the numbers of a box run up to, in an image of this size."""
        return size if self.boxes_are_in_pixels else _THOUSANDTHS

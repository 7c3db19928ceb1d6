"""A processor with its family: how many tokens it makes of a text and its media."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._models.known import family_of
from qwen_vl_safe._request.geometry import ProcessorRules, Shape

_tokenizer_lock = threading.RLock()


def holding_the_tokenizer() -> AbstractContextManager[object]:
    """Each call sets a tokenizer's truncation and padding, and then encodes under them.

    Another thread's call in between would change them.
    """
    return _tokenizer_lock


def _renew_lock() -> None:
    global _tokenizer_lock
    _tokenizer_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Model:
    """It refuses a processor of an unknown family, and never runs one on media."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.family = processor, family_of(processor)
        self.patch_size: int = processor.image_processor.patch_size
        self.factor: int = self.patch_size * processor.image_processor.merge_size
        self.frames_per_step: int = getattr(processor.video_processor, "temporal_patch_size", 2)

    def rules(self, decides: bool, asked: Mapping[str, object] | None = None) -> ProcessorRules:
        return self.family.rules(self.processor, self.family, decides, asked or {})

    @property
    def sample_rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @property
    def most_samples(self) -> int | None:
        """How much of a sound the processor keeps."""
        hearing = self.family.hearing
        if hearing is None or not hearing.cuts_long_sound:
            return None
        return int(self.processor.feature_extractor.n_samples)

    def encode(self, text: str) -> list[int]:
        with holding_the_tokenizer():
            ids: list[int] = self.processor.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def pad_tokens(self, shape: Shape) -> int:
        """Those of an image or a video."""
        return self._steps(shape) * math.prod(shape.size) // self.factor**2

    def length(self, text: str, shapes: Sequence[Shape]) -> int:
        """The tokens of a rendered text, which has one pad token for each image and video."""
        return len(self.encode(self.written_out(text, shapes))) + self.added_pads(shapes)

    def written_out(self, text: str, shapes: Sequence[Shape]) -> str:
        """That text as the processor writes it out, with each run of pads as one."""
        videos = [shape for shape in shapes if shape.frames is not None]
        if videos and self.family.video_text is not None:
            return self._with_video_text(text, videos)
        return text

    def added_pads(self, shapes: Sequence[Shape]) -> int:
        """The pad tokens that ``written_out`` leaves out."""
        runs = len(shapes)
        if self.family.video_text is not None:
            runs = sum(map(self._steps, shapes))
        return sum(map(self.pad_tokens, shapes)) - runs

    def sound_tokens(self, seconds: Sequence[float]) -> list[int]:
        """The pad tokens of each of the sounds that the processor gets in one call."""
        hearing = self.family.hearing
        assert hearing is not None
        hop = self.processor.feature_extractor.hop_length
        samples = [round(each * self.sample_rate) for each in seconds]
        # All are padded to one length, and a frame that would reach past it is left out.
        most_frames = (self.most_samples or max(samples)) // hop
        frames = [min(math.ceil(each / hop), most_frames) for each in samples]
        return [hearing.tokens(self.processor, each) for each in frames]

    def _steps(self, shape: Shape) -> int:
        return math.ceil((shape.frames or 1) / self.frames_per_step)

    def _with_video_text(self, text: str, videos: Sequence[Shape]) -> str:
        video_text, size = self.family.video_text, self.frames_per_step
        assert video_text is not None
        slots = [self.processor.video_token]
        if self._replaces_all_of(video_text.slot):
            slots.insert(0, video_text.slot)
        pieces = re.split("|".join(map(re.escape, slots)), text, maxsplit=len(videos))
        for number, video in enumerate(videos[: len(pieces) - 1]):
            steps = [video.times[at : at + size] for at in range(0, len(video.times), size)]
            pieces[number] += "".join(map(video_text.step, steps))
        return "".join(pieces)

    def _replaces_all_of(self, slot: str) -> bool:
        """Some releases of transformers 5, such as 5.19, keep the markers around the pad token."""
        kinds = [each for each in type(self.processor).__mro__ if each.__name__ != "ProcessorMixin"]
        if not any("replace_video_token" in vars(each) for each in kinds):
            return True  # its own ``__call__`` does the replacing
        (text,), _ = self.processor.get_text_with_replacements([slot], [], ["video"], [])
        return bool(text == "video")

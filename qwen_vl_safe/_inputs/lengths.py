"""A record's whole length in tokens, from the real template, tokenizer and processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe._datasets.records import Chat, Measure
from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION, blaming_the_record, split_template
from qwen_vl_safe._inputs.sizing import patch_geometry, rules_of
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import (
    DecodedVideoRequest,
    FrameListRequest,
    VideoFileRequest,
    frame_list_request,
    parse,
)
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._video import files
from qwen_vl_safe._video.sampling import sample_file
from qwen_vl_safe.errors import BackendUnavailableError, RequestError, is_machine_fault, summary_of


class Model:
    """A processor, asked about text and never given real pixels."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.factor = processor, math.prod(patch_geometry(processor))
        rules = rules_of(processor, "upstream")
        self.writes_times = rules.per_clip  # as Qwen3-VL does, before each step of a video
        self.is_qwen_2_5 = type(processor).__name__.startswith("Qwen2_5")
        self._frames_per_step = rules.temporal_patch_size
        split_template(processor, {}, False)  # refuses a processor without a template

    def render_parts(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        template, _ = split_template(self.processor, chat.keywords, add_generation_prompt)
        return template.render_whole(chat.messages, 0)

    def render_text(
        self,
        messages: list[dict[str, Any]],
        keywords: Mapping[str, Any],
        add_generation_prompt: bool = False,
    ) -> str:
        """Renders the template alone, for trainers that write the pad tokens into the text."""
        template, _ = split_template(self.processor, keywords, add_generation_prompt)
        return blaming_the_record(
            "the chat template rejects it",
            lambda: template.render(messages),
            lambda: split_template(self.processor, {}, False)[0].render(PLAIN_CONVERSATION),
        )

    def length(self, text: str, measures: list[Measure]) -> int:
        """The processor gets pictures of one token each, and the real ones' surplus is added.

        So whatever text it writes around them, such as a video's times, is counted as it is.
        """
        ids = blaming_the_record(
            "the processor rejects it",
            lambda: self._token_ids(text, measures),
            lambda: self._token_ids("Hello", []),
        )
        return len(ids) + sum(
            math.ceil((each.shape.frames or 1) / self._frames_per_step)
            * (math.prod(each.shape.size) // self.factor**2 - 1)
            for each in measures
        )

    def _token_ids(self, text: str, measures: list[Measure]) -> Any:
        if not measures:
            return self.processor.tokenizer(text, add_special_tokens=False)["input_ids"]
        side, media = self.factor, dict[str, Any]()
        if images := [Image.new("RGB", (side, side)) for m in measures if m.kind == "image"]:
            media.update(images=images, images_kwargs={"do_resize": False})
        if clips := [list(each.times) for each in measures if each.kind == "video"]:
            metadata = [
                {"fps": 1.0, "frames_indices": t, "total_num_frames": len(t)} for t in clips
            ]
            media.update(
                videos=[torch.zeros(len(t), 3, side, side, dtype=torch.uint8) for t in clips],
                videos_kwargs={
                    "do_resize": False,
                    "do_sample_frames": False,
                    "video_metadata": metadata,
                },
            )
        return self.processor(text=[text], return_tensors="pt", **media)["input_ids"][0]


def planned_times(part: Mapping[str, Any], frames: int, job: Job) -> list[float]:
    """The times that the processor will be told for a video's ``frames``, without decoding it."""
    request = parse(part, "video")
    if isinstance(request, VideoFileRequest):
        if (listed := frames_in_folder(request.source, job.options)) is None:
            return _times_in_file(request, job)
        request = frame_list_request(listed, request.sizing, request.element)
    if isinstance(request, DecodedVideoRequest):
        times = [index / request.raw_fps for index in request.metadata["frames_indices"]]
        return times + times[-1:] * (frames - len(times))
    assert isinstance(request, FrameListRequest)
    return [position / request.sample_fps for position in range(frames)]


def _times_in_file(request: VideoFileRequest, job: Job) -> list[float]:
    with files.VideoFile(request.source, job) as video:
        timeline, _ = video.inspect(files.no_frames)
    chosen = sample_file(timeline, request, job.rules, job.options)
    if timeline.is_variable_rate and chosen.labels is None:
        return [float(timeline.seconds[index]) for index in chosen.indices]
    return [index / timeline.fps for index in chosen.labels or chosen.indices]


@functools.lru_cache(maxsize=1)
def load_model(folder: str) -> Model:
    try:
        from transformers import AutoProcessor
    except ImportError as error:
        raise BackendUnavailableError(
            "counting tokens needs transformers: pip install transformers torchvision"
        ) from error
    loader: Any = AutoProcessor
    try:
        processor = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # it raises most builtin types on a folder that it cannot use
        if is_machine_fault(error):
            raise
        raise RequestError(f"{folder} holds no usable processor ({summary_of(error)})") from error
    return Model(processor)

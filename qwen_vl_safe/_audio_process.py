"""The functions that ``qwen_omni_utils`` 0.0.9 adds to those of ``qwen_vl_utils``.

Under ``run`` and ``install`` this module stands for its ``v2_5.audio_process``.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe import vision_process
from qwen_vl_safe._loader.handlers import Item, Sound, sounds_in
from qwen_vl_safe._loader.making import make_loader, require_positive
from qwen_vl_safe._pickling import public
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

SAMPLE_RATE = 16000  # a framework may set it


@public
def fetch_audio(
    ele: Mapping[str, Any], *, options: Options | None = None, on_repair: OnRepair | None = None
) -> NDArray[np.float32]:
    """Load one audio part, or the sound of one video part, as mono float32 at 16 kHz.

    Args:
        ele: The part, such as ``{"audio": "talk.wav", "audio_start": 2}``. For a video part, the
            sound is that of its range, in step with its frames.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.

    Raises:
        EmptyVideoError: The video has no sound, or the range is empty.
        MediaError: The part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: The ``audio`` extra is not installed.
        RequestError: An argument is wrong.
    """
    return _load([Item("audio", ele)], options, on_repair)[0]


@public
def process_audio_info(
    conversations: Any,
    use_audio_in_video: bool,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
) -> list[NDArray[np.float32]] | None:
    """Load all the sound, in the order of the parts. None if there is none.

    Args:
        conversations: A list of messages, or a list of such lists.
        use_audio_in_video: Load each video's sound too.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.

    Raises:
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: The ``audio`` extra is not installed.
        RequestError: An argument is wrong.
    """
    return _load(sounds_in(conversations, use_audio_in_video), options, on_repair) or None


@public
def process_mm_info(
    conversations: Any,
    use_audio_in_video: bool,
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = 14,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
) -> tuple[Any, ...]:
    """Load all the media: ``(audios, images, videos)``, each a list or None.

    Args:
        conversations: A list of messages, or a list of such lists.
        use_audio_in_video: Load each video's sound too.
        return_video_kwargs: Add a fourth value, the keywords for the processor.
        return_video_metadata: Give each video as ``(tensor, metadata)``.
        image_patch_size: 16 for Qwen3-Omni; 14 for Qwen2.5-Omni.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.

    Raises:
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that a source needs is not installed.
        RequestError: An argument is wrong.
    """
    ours: dict[str, Any] = {"options": options, "on_repair": on_repair}
    audios = process_audio_info(conversations, use_audio_in_video, **ours)
    process_vision_info: Any = vision_process._ORIGINALS["process_vision_info"]
    shapes = (return_video_kwargs, return_video_metadata, image_patch_size)
    return audios, *process_vision_info(conversations, *shapes, **ours)


def _load(
    items: Sequence[Item], options: Options | None, on_repair: OnRepair | None
) -> list[NDArray[np.float32]]:
    require_positive(SAMPLE_RATE=SAMPLE_RATE)
    loader = make_loader(options=options, on_repair=on_repair, can_drop=False)
    loaded = replace(loader, sample_rate=int(SAMPLE_RATE)).load(items)
    return [each.value.samples for each in loaded if isinstance(each.value, Sound)]

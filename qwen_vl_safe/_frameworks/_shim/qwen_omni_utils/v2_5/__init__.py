"""Upstream's names. Frameworks reach the two modules through this one, and patch them."""

import sys as _sys

import qwen_vl_safe as _safe
from qwen_vl_safe._frameworks.install import omni_audio_process as _omni_audio_process

_safe.install()
vision_process = _sys.modules[f"{__name__}.vision_process"] = _safe.vision_process
audio_process = _sys.modules[f"{__name__}.audio_process"] = _omni_audio_process()

process_audio_info = audio_process.process_audio_info
extract_vision_info, smart_resize = _safe.extract_vision_info, _safe.smart_resize
fetch_image, fetch_video = _safe.fetch_image, _safe.fetch_video
process_vision_info = _safe.process_vision_info


def process_mm_info(
    conversations,
    use_audio_in_video,
    return_video_kwargs=False,
    return_video_metadata=False,
    image_patch_size=14,
):
    """Calls the audio and vision functions through this module, so that a host can replace them."""
    return process_audio_info(conversations, use_audio_in_video), *process_vision_info(
        conversations,
        return_video_kwargs=return_video_kwargs,
        return_video_metadata=return_video_metadata,
        image_patch_size=image_patch_size,
    )

"""Upstream's names. Frameworks reach the two modules through this one, and patch them."""

import sys as _sys

import qwen_vl_safe as _safe
from qwen_vl_safe._frameworks.known import OMNI as _OMNI
from qwen_vl_safe._frameworks.upstream import takeover as _takeover

vision_process = _takeover.vision_process_for(_OMNI)
audio_process = _sys.modules[f"{__name__}.audio_process"] = _takeover.omni_audio_process()

# The package's functions stay the originals when its vision_process is patched.
_home = _safe if vision_process is _safe.vision_process else vision_process
process_audio_info = audio_process.process_audio_info
extract_vision_info, smart_resize = _home.extract_vision_info, _home.smart_resize
fetch_image, fetch_video = _home.fetch_image, _home.fetch_video
process_vision_info = _home.process_vision_info


def process_mm_info(
    conversations,
    use_audio_in_video,
    return_video_kwargs=False,
    return_video_metadata=False,
    image_patch_size=14,
):
    """Calls the audio and vision functions through this module, as a framework may patch it."""
    keywords = {"return_video_kwargs": return_video_kwargs}
    # An older release takes either of these two as a call for 0.0.14's results.
    if _home is _safe or return_video_metadata or image_patch_size != 14:
        keywords["return_video_metadata"] = return_video_metadata
        keywords["image_patch_size"] = image_patch_size
    sounds = process_audio_info(conversations, use_audio_in_video)
    return sounds, *process_vision_info(conversations, **keywords)

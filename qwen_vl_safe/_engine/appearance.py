"""How an item's stored pixels differ from what a viewer shows, as far as its header tells."""

from __future__ import annotations

from contextlib import closing

from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._images.decode import image_differences
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import FrameListRequest, ImageRequest, parse
from qwen_vl_safe._sources import identify
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._sources.sequences import frames_in_folder
from qwen_vl_safe._video.backends.protocol import CannotReadError, ReadSettings


def differences(item: Item, job: Job) -> list[str]:
    """Any of "turned by EXIF", "ICC profile", "HDR", "non-square pixels" and "alpha".

    A frame list is judged by its first frame. An unreadable item raises its ``MediaError``.
    """
    request = parse(item.part, item.kind)
    if isinstance(request, ImageRequest):
        return image_differences(request.source, job)
    if isinstance(request, FrameListRequest):
        return image_differences(request.frames[0], job) if len(request.frames) else []
    if (frames := frames_in_folder(request.source, job.options)) is not None:
        return image_differences(frames[0], job)
    from qwen_vl_safe._video.backends.pyav import displayed, stream

    with open_source(request.source, job.options, job.deadline, is_video=True) as blob:
        identify.refuse_non_media(blob)
        try:
            with stream.translating():
                opened = stream.OpenStream(blob, ReadSettings(job.options, 1, job.deadline))
        except CannotReadError:  # another backend may read it, and shows it as stored
            return []
        with closing(opened):
            return displayed.look_of(opened.video).differences()

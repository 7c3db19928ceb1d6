"""What has to be loaded for a record, in the order in which the processor takes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qwen_vl_safe._inputs.sizing import Defaults
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._records.record import Medium, Record
from qwen_vl_safe._request.defaults import with_defaults
from qwen_vl_safe._request.parts import Place


class Slot(NamedTuple):
    item: Item  # whose part has the call's defaults
    medium: Medium  # for the sound of a video, that video
    is_sound_of_video: bool = False  # which has no place of its own in the text


def slots_of(record: Record, number: int, defaults: Defaults, hears_videos: bool) -> list[Slot]:
    """``number`` is the record's place in its call."""
    tracks = {each.sound_of: each for each in record.media if hears_videos and each.sound_of}
    slots = []
    for position, turn in enumerate(record.turns):
        for index, medium in enumerate(turn.parts):
            if not isinstance(medium, Medium) or tracks.get(medium.sound_of or ()) is medium:
                continue
            place = Place(number, position, index)
            part = with_defaults(medium.part, defaults.get(medium.kind, {}))
            if medium.sound_of is not None:
                video = next(each for each in record.media if each.address == medium.sound_of)
                part = _in_range_of(with_defaults(video.part, defaults.get("video", {})), medium)
            slots.append(Slot(Item(medium.kind, part, place), medium))
            if hears_videos and medium.kind == "video":
                track = tracks.get(medium.address)
                sound = part if track is None else _in_range_of(part, track)
                slots.append(Slot(Item("audio", sound, place), medium, is_sound_of_video=True))
    return slots


def _in_range_of(video: Mapping[str, object], track: Medium) -> dict[str, object]:
    ends = {"audio_start": video.get("video_start"), "audio_end": video.get("video_end")}
    return with_defaults(track.part, {key: end for key, end in ends.items() if end is not None})

"""The media that a row or a message lists beside its text."""

from __future__ import annotations

import re
from collections.abc import Mapping

from PIL import Image

from qwen_vl_safe._records.cells import Cell, Fields, as_list, decoded, entries
from qwen_vl_safe._records.parts import PartReader, kind_named_by
from qwen_vl_safe._records.record import Medium, RefusedError
from qwen_vl_safe._request.kinds import KINDS, Kind

FRAMES = "video_frames"
USUAL: dict[Kind, tuple[str, ...]] = {kind: (f"{kind}s", kind) for kind in KINDS}
_ENDINGS = ("_path", "_paths", "_file", "_files", "_url", "_urls", "_filepath", "_list")
_STEMS: dict[Kind, tuple[str, ...]] = {
    "image": ("image", "img"),
    "video": ("video",),
    "audio": ("audio", "wav", "speech"),
}
# These count only if the usual ones are empty. Beside those, they tell where the media came from.
_OTHER_NAMES = {
    kind: (*(stem + ending for stem in stems for ending in _ENDINGS), *stems[1:], f"input_{kind}")
    for kind, stems in _STEMS.items()
}
# In these, the suffix tells the kind.
_ANY_KIND = ("path", "file_name", "file_path", "media", "media_path", "image_name", "video_name")
_REFERS_TO_MEDIA = re.compile(
    r"(image|img|video|vid|audio|frame|screenshot|photo|picture)s?"
    r"(_?(id|name|key|dir|folder|path|base64|b64|bytes|data))?s?"
)
_NUMBERED = re.compile(
    r"(image|img|video|audio)s?[ _-]?([a-z]|\d+|left|right|before|after|first|second)"
)
_ANIMATED_SUFFIXES = (".gif", ".webp")


def media_in(fields: Fields, reader: PartReader, has_own: bool = False) -> list[Medium]:
    """``has_own`` says that the turns carry media, beside which only the usual names count."""
    media: list[Medium] = []
    for kind in KINDS:
        column = _column_of(kind, fields, has_own)
        if column is not None and column.name == FRAMES:
            media.append(reader.medium(column._replace(value=decoded(column.value)), kind))
        elif column is not None:
            media += column_media(column, kind, reader)
    if media or has_own:
        return media
    if as_list(fields.given.get(FRAMES)) is not None:  # an empty list, which loading refuses
        return [Medium("video", [], address=(*fields.at, FRAMES))]
    return _named_by_suffix(fields, reader)


def _column_of(kind: Kind, fields: Fields, has_own: bool) -> Cell | None:
    frames = fields.take(FRAMES) if kind == "video" else None
    if frames is not None:
        return frames
    column = fields.take(*USUAL[kind])
    if column is None:
        return None if has_own else fields.take(*_OTHER_NAMES[kind])
    second = fields.take(*USUAL[kind])
    if second is not None and _listed(second) != _listed(column):
        raise RefusedError(f"it has {kind}s under both {column.key!r} and {second.key!r}; keep one")
    return column


def _listed(column: Cell) -> list[str]:
    return [repr(entry.value).partition(" at 0x")[0] for entry in entries(column.value, ())]


def column_media(column: Cell, kind: Kind, reader: PartReader) -> list[Medium]:
    value = decoded(column.value)
    if isinstance(value, Mapping) and value and all(str(key).startswith("<") for key in value):
        # MiniCPM-V names each image by its tag.
        tags = sorted(filter(value.get, value), key=lambda tag: (len(tag), tag))
        return [reader.medium(Cell((*column.at, tag), value[tag]), kind) for tag in tags]
    return [reader.medium(entry, kind) for entry in entries(value, column.at)]


def _named_by_suffix(fields: Fields, reader: PartReader) -> list[Medium]:
    column = fields.peek(*_ANY_KIND)
    if column is None:
        return []
    kinds = [kind_named_by(entry.value) for entry in entries(column.value, ())]
    if kinds[0] is None or len(set(kinds)) > 1:
        return []
    fields.take(column.name)
    return column_media(column, kinds[0], reader)


def as_one_video(videos: list[Medium]) -> list[Medium]:
    """A column of videos that lists only still pictures is one video's frames."""
    for video in videos:
        is_still = kind_named_by(video.source) == "image" or isinstance(video.source, Image.Image)
        if not is_still or str(video.source).lower().endswith(_ANIMATED_SUFFIXES):
            return videos
    if len(videos) < 2:
        return videos
    return [Medium("video", [each.source for each in videos], address=videos[0].address[:-1])]


def kind_held_by(value: object, depth: int = 3) -> Kind | None:
    """The kind of medium that a value names or holds, if it does."""
    if isinstance(value, str):
        return kind_named_by(value)
    if isinstance(value, (Image.Image, bytes)):
        return "image"
    inner = list(value.values()) if isinstance(value, Mapping) else as_list(value)
    if inner is None or depth == 0:
        return None
    return next(filter(None, (kind_held_by(each, depth - 1) for each in inner[:8])), None)


def refuse_unread_media(row: Fields, kinds: set[Kind]) -> None:
    """Refuses a column that seems to name media which the model would not get.

    Beside media that were read, other names of files are common and harmless, such as that of the
    video which some frames are from. See Note [A closed reader].
    """
    for column in row.unread():
        kind, name = kind_held_by(column.value), column.name
        if kinds:
            is_spoken = kinds == {"image"} or "question" in name or "query" in name
            is_unheard = kind == "audio" and is_spoken
            is_lost = is_unheard or (kind is not None and _NUMBERED.fullmatch(name))
        else:
            is_lost = (kind is not None and name != "id") or _REFERS_TO_MEDIA.fullmatch(name)
        if is_lost:
            raise RefusedError(
                f"the column {column.key!r} names media that would not be loaded; list their "
                "files under 'images', 'videos' or 'audios', or remove the column"
            )

"""The time ranges and budgets that a row gives beside its media."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qwen_vl_safe._records.cells import Cell, Fields, as_list, decoded
from qwen_vl_safe._records.record import Json, Medium, Record, RefusedError, Turn
from qwen_vl_safe._request.defaults import with_defaults
from qwen_vl_safe._request.kinds import Kind

_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_COUNTS = ("total_pixels", "fps", "nframes", "min_frames", "max_frames", "sample_fps", "raw_fps")
_KEYS: dict[Kind, tuple[str, ...]] = {
    "image": _SIZES,
    "video": (*_SIZES, *_COUNTS, "video_start", "video_end"),
    "audio": ("audio_start", "audio_end"),
}
BUDGET_KEYS = frozenset(key for keys in _KEYS.values() for key in keys)
_STARTS, _ENDS = ("start", "start_time", "starttime"), ("end", "end_time", "endtime")
# Some datasets mean a part of the file by these, and others the answer to the question.
_MAY_BE_A_RANGE = re.compile(
    r"(?:^|_)(?:start|begin|end|offset)(?:_|$|sec|frame|ms)|^(?:clip|segment|span|time_range)s?$"
    r"|^timestamps?$|^frames?_(?:indices|idx|ids|range|timestamps?)$"
)
_NUMBER = re.compile(r"\d+(?::\d\d)*(?:\.\d+)?")
_TIME = re.compile(rf"({_NUMBER.pattern})\s?s?")
_ASKS_WHEN = re.compile(r"\b(when|timestamps?|moment|locali[sz]e)\b|何时|时间", re.IGNORECASE)


def with_settings(turns: list[Turn], row: Fields, budgets: Json, is_supervised: bool) -> list[Turn]:
    """The turns, whose media have the row's settings where they have none of their own.

    ``budgets`` are those of the row's ``chat_template_kwargs``.
    """
    media = [each for turn in turns for each in turn.media]
    if not media:
        return turns
    settled = [_with_own_range(each, turns, is_supervised) for each in media]
    kinds = {each.kind for each in media}
    given = dict(budgets)
    for key in {key for kind in kinds for key in _KEYS[kind]}:
        cell = row.take(key)
        if cell is not None:
            given[key] = cell.value
    if given:
        settled = _with_row_keys(settled, given)
    timed = [number for number, each in enumerate(settled) if each.kind != "image"]
    if len(timed) == 1:
        settled[timed[0]] = _with_range(settled[timed[0]], row, turns, is_supervised)
    if timed:
        _refuse_doubtful_ranges(row, is_supervised)
    if all(new is old for new, old in zip(settled, media, strict=True)):
        return turns
    return _with_media(turns, settled)


def with_dataset_defaults(record: Record, given: Json) -> Record:
    """Applies the keys of a dataset's entry in a mix."""
    media = []
    for medium in record.media:
        defaults = {key: given[key] for key in _KEYS[medium.kind] if key in given}
        media.append(replace(medium, settings=with_defaults(medium.settings, defaults)))
    return replace(record, turns=tuple(_with_media(record.turns, media)))


def _with_media(turns: Sequence[Turn], media: list[Medium]) -> list[Turn]:
    left = iter(media)
    return [
        replace(turn, parts=tuple(next(left) if isinstance(p, Medium) else p for p in turn.parts))
        for turn in turns
    ]


def _with_row_keys(media: list[Medium], given: Json) -> list[Medium]:
    result = []
    for position, medium in enumerate(media):
        defaults = {}
        for key in given.keys() & _KEYS[medium.kind]:
            takers = [n for n, each in enumerate(media) if key in _KEYS[each.kind]]
            defaults[key] = _share(key, given[key], takers.index(position), len(takers))
        if medium.kind == "video" and as_list(medium.source) is not None:
            defaults = _for_frames(defaults)
        result.append(replace(medium, settings=with_defaults(medium.settings, defaults)))
    return result


def _share(key: str, value: object, position: int, count: int) -> object:
    """One value serves all the media, and a list has one for each."""
    listed = as_list(decoded(value))
    if listed is None:
        return value
    if len(listed) != count:
        raise RefusedError(f"{key!r} has {len(listed)} values for {count} media; give one for each")
    return listed[position]


def _for_frames(defaults: dict[str, object]) -> dict[str, object]:
    for key in defaults.keys() & {"video_start", "video_end"}:
        raise RefusedError(
            f"{key!r} cannot cut a list of frames; list only the frames that are meant, and "
            "remove it"
        )
    if "fps" in defaults:  # a list is never sampled, so this can only be its own rate
        return {"sample_fps": defaults["fps"], **defaults}
    return defaults


def _with_own_range(medium: Medium, turns: list[Turn], is_supervised: bool) -> Medium:
    """Reads a part's own keys, also those inside an object such as ``video_url``."""
    settings = medium.settings
    source = medium.source
    if isinstance(source, Mapping):
        inner = {k: v for k, v in source.items() if k in BUDGET_KEYS and v is not None}
        if inner:
            medium = replace(medium, settings={**inner, **settings})
        settings = {**source, **settings}
    if medium.kind == "image" or not settings:
        return medium
    fields = Fields({key: value for key, value in settings.items() if key not in BUDGET_KEYS})
    medium = _with_range(medium, fields, turns, is_supervised=True)
    _refuse_doubtful_ranges(fields, is_supervised)
    return medium


def _with_range(medium: Medium, fields: Fields, turns: list[Turn], is_supervised: bool) -> Medium:
    """Takes ``start`` and ``end`` for the medium's range, if they can be nothing else."""
    start, end = _seconds(fields.peek(*_STARTS)), _seconds(fields.peek(*_ENDS))
    read: list[tuple[str, ...]] = [_STARTS, _ENDS]
    if start is None and end is None:  # NeMo's manifests
        start, length = _seconds(fields.peek("offset")), _seconds(fields.peek("duration"))
        end = None if start is None or length is None else start + length
        read = [("offset",), ("duration",)]
    if start is None or end is None or not 0 <= start < end or not is_supervised:
        return medium
    keys = (f"{medium.kind}_start", f"{medium.kind}_end")
    is_cut = any(key in medium.settings for key in keys) or as_list(medium.source) is not None
    is_asked_for = medium.kind == "video" and _may_be_about_time(turns)
    if is_cut or is_asked_for or _are_quoted(start, end, turns):
        return medium
    for names in read:
        fields.take(*names)
    settings = {**medium.settings, keys[0]: start, keys[1]: end}
    return replace(medium, settings=settings, promised_s=end - start)


def _seconds(cell: Cell | None) -> float | None:
    time = None if cell is None else _TIME.fullmatch(str(cell.value))
    return None if time is None else _as_seconds(time[1])


def _as_seconds(text: str) -> float:
    fields = reversed(text.split(":")[-3:])
    return sum(float(each) * 60.0**power for power, each in enumerate(fields))


def _may_be_about_time(turns: list[Turn]) -> bool:
    """An answer can give a range in frames, in per cent or in tokens, and it is then no cut."""
    for turn in turns:
        if turn.role == "assistant" and len(_NUMBER.findall(turn.text)) > 1:
            return True
        if turn.role == "user" and _ASKS_WHEN.search(turn.text):
            return True
    return False


def _are_quoted(start: float, end: float, turns: list[Turn]) -> bool:
    """Whether the text names both times, which then count from the start of the whole file."""
    named = [_as_seconds(each) for turn in turns for each in _NUMBER.findall(turn.text)]
    return all(any(abs(each - time) < 1 for each in named) for time in (start, end))


def _refuse_doubtful_ranges(fields: Fields, is_supervised: bool) -> None:
    """In data for RL, all but ``start`` and ``end`` are taken for what a reward compares with."""
    for cell in fields.unread():
        name = cell.name
        is_doubtful = name in (*_STARTS, *_ENDS) or (is_supervised and _MAY_BE_A_RANGE.search(name))
        is_one_moment = name.startswith(("timestamp", "clip", "segment")) and name.isalpha()
        is_harmless = (is_one_moment and _TIME.fullmatch(str(cell.value))) or (
            name == "offset" and _seconds(cell) == 0
        )
        if is_doubtful and not is_harmless and _holds_times(cell.value):
            raise RefusedError(
                f"{cell.key!r} may name the part of the file that is meant, or something else; "
                "give a range in seconds as 'video_start' and 'video_end' (for sound, "
                "'audio_start' and 'audio_end'), and remove it"
            )


def _holds_times(value: object) -> bool:
    value = decoded(value)
    inner = list(value.values()) if isinstance(value, Mapping) else as_list(value)
    if inner is not None:
        return any(map(_holds_times, inner[:4]))
    return bool(_TIME.fullmatch(str(value)))

"""Puts the media of columns into the turns, where tags such as ``<image>`` ask for them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from qwen_vl_safe._records.columns import as_one_video
from qwen_vl_safe._records.record import Medium, Part, RefusedError, Text, Turn
from qwen_vl_safe._request.kinds import KINDS, Kind

_XTUNERS: dict[str, Kind] = {"<IMG_CONTEXT>": "image", "<VIDEO_CONTEXT>": "video"}
_KIND_OF_TAG: dict[str, Kind] = {
    **{f"<{kind}>": kind for kind in KINDS},
    **{f"<|{kind}|>": kind for kind in KINDS},
    **dict.fromkeys(("<ImageHere>", "<image_placeholder>"), "image"),
    "<speech>": "audio",
    **_XTUNERS,
}
_NUMBERED = r"<\|?(?P<kind>image|video|audio)[ _-]?(?P<number>\d{1,4})\|?>"
_TAG = re.compile("|".join([*map(re.escape, _KIND_OF_TAG), _NUMBERED]))
_QUOTED = re.compile(r"`<\w+>`|</(?:image|video|audio)>")


class _Place(NamedTuple):
    """A tag in a text part, or a media part without a source."""

    turn: int
    part: int
    span: tuple[int, int]
    kind: Kind
    tag: str = ""  # empty for a part
    number: int | None = None
    is_in_answer: bool = False


def with_media(turns: list[Turn], media: list[Medium], adds_missing_tags: bool) -> list[Turn]:
    """The turns, with each of these media in its place. A tag that gets none is text."""
    places = list(_places_in(turns))
    if not places and not media:
        return turns
    has_own = any(not _is_slot(each) for turn in turns for each in turn.media)
    if has_own and not media:  # beside parts that carry their own media, a tag is only text
        return [_with_xtuners_tags(turn) for turn in turns]
    filled: dict[_Place, Medium] = {}
    in_front: list[Medium] = []
    for kind in KINDS:
        given = [each for each in media if each.kind == kind]
        asked = _places_for(kind, places, media)
        if kind == "video" and len(asked) != len(given):
            given = as_one_video(given)
        if not given:
            continue
        asked = _without_quotations(asked, len(given), turns)
        missing = len(given) - len(asked)
        may_add = not has_own and (adds_missing_tags or not asked)
        if missing < 0 or (missing and not may_add):
            raise _mismatch(len(asked), kind, len(given))
        in_front += given[:missing]
        filled.update(zip(asked, given[missing:], strict=True))
    _refuse_stray_tags(turns, [place for place in places if place not in filled], media)
    return _with_in_front(_filled(turns, filled), in_front)


def with_own_media(turn: Turn, media: list[Medium]) -> Turn:
    """The turn of a message that lists media of its own, as Ollama's do."""
    (placed,) = with_media([replace(turn, role="user")], media, adds_missing_tags=False)
    return replace(placed, role=turn.role)


def _with_xtuners_tags(turn: Turn) -> Turn:
    """XTuner lists a turn's media as parts, and has tags in the text for their places."""
    if not any(tag in turn.text for tag in _XTUNERS):
        return turn
    texts = tuple(part for part in turn.parts if isinstance(part, Text))
    return with_own_media(replace(turn, parts=texts), turn.media)


def _is_slot(medium: Medium) -> bool:
    return medium.source is None or (isinstance(medium.source, str) and not medium.source)


def _places_in(turns: list[Turn]) -> Iterator[_Place]:
    for number, turn in enumerate(turns):
        is_answer = turn.role == "assistant"
        for index, part in enumerate(turn.parts):
            if isinstance(part, Medium):
                if _is_slot(part):
                    yield _Place(number, index, (0, 0), part.kind)
                continue
            for tag in _TAG.finditer(part.text):
                kind = _KIND_OF_TAG.get(tag[0]) or _KIND_OF_TAG[f"<{tag['kind']}>"]
                ordinal = int(tag["number"]) if tag["number"] else None
                yield _Place(number, index, tag.span(), kind, tag[0], ordinal, is_answer)


def _places_for(kind: Kind, places: list[_Place], media: list[Medium]) -> list[_Place]:
    own = [place for place in places if place.kind == kind]
    is_untagged_video = kind == "video" and all(place.is_in_answer for place in own)
    if is_untagged_video and not any(each.kind == "image" for each in media):  # as in LLaVA-Video
        own = [place for place in places if place.kind == "image" and place.tag] or own
    plain = [place for place in own if place.number is None]
    if plain:  # then "<image 1>" only refers to an image
        return plain
    numbered = [place for place in own if not place.is_in_answer]
    numbers = [place.number or 0 for place in numbered]
    if numbers != sorted(set(numbers)) and any(each.kind == kind for each in media):
        raise RefusedError(
            f"its numbered tags, such as {numbered[0].tag}, are repeated or out of order; write "
            f"<{kind}> where each {kind} belongs",
            "tag_mismatch",
        )
    return numbered


def _without_quotations(places: list[_Place], given: int, turns: list[Turn]) -> list[_Place]:
    """If the questions have a tag for each medium, those in the answers are only text.

    So they are if the questions have none, unless they are for images: an answer may show one.
    """
    in_questions = [place for place in places if not place.is_in_answer]
    if len(in_questions) == given:
        return in_questions
    is_html = bool(places) and not in_questions and places[0].kind != "image"
    return [] if is_html and any(turn.role == "user" for turn in turns) else places


def _refuse_stray_tags(turns: list[Turn], left: list[_Place], media: list[Medium]) -> None:
    """A question with a tag and no medium would teach the model to answer without looking."""
    kinds = {each.kind for each in media}
    for place in left:
        is_quoted = place.is_in_answer or _QUOTED.search(turns[place.turn].text)
        if place.tag and not is_quoted and place.kind not in kinds:
            raise _mismatch(sum(each.kind == place.kind for each in left), place.kind, 0)


def _mismatch(tags: int, kind: Kind, given: int) -> RefusedError:
    return RefusedError(
        f"{tags} <{kind}> tags for {given} {kind}s; give each one tag, and list them under "
        f"'{kind}s'",
        "tag_mismatch",
    )


def _filled(turns: list[Turn], media: dict[_Place, Medium]) -> list[Turn]:
    by_part: dict[tuple[int, int], list[_Place]] = {}
    for place in sorted(media):
        by_part.setdefault((place.turn, place.part), []).append(place)
    result = list(turns)
    for number in {place.turn for place in media}:
        parts: list[Part] = []
        for index, part in enumerate(turns[number].parts):
            parts += _pieces(part, by_part.get((number, index), []), media)
        result[number] = replace(turns[number], parts=tuple(_with_sounds_paired(parts)))
    return result


def _pieces(part: Part, places: list[_Place], media: dict[_Place, Medium]) -> Iterator[Part]:
    if not places:
        yield part
    elif isinstance(part, Medium):
        yield _in_slot(part, media[places[0]])
    else:
        start = 0
        for place in places:
            if place.span[0] > start:
                yield Text(part.text[start : place.span[0]])
            yield media[place]
            start = place.span[1]
        if start < len(part.text):
            yield Text(part.text[start:])


def _in_slot(slot: Medium, medium: Medium) -> Medium:
    index, position = slot.settings.get("index"), medium.address[1:2]
    if index is not None and position and (index,) != position:
        raise RefusedError(
            f"a part has the 'index' {index!r:.20}, and comes as number {position[0]}; list the "
            f"{medium.kind}s in the order of their parts"
        )
    return replace(medium, settings={**slot.settings, **medium.settings})


def _with_sounds_paired(parts: list[Part]) -> Iterator[Part]:
    """LLaMA-Factory writes ``<video><audio>`` for a video and its own sound."""
    video: Medium | None = None
    for part in parts:
        if isinstance(part, Medium):
            if part.kind == "audio" and video is not None:
                part = replace(part, sound_of=video.address)
            video = part if part.kind == "video" else None
        else:
            video = None
        yield part


def with_namesakes_paired(turns: list[Turn]) -> list[Turn]:
    """``clip.wav`` beside ``clip.mp4`` is that video's sound, wherever their tags stand."""
    media = [each for turn in turns for each in turn.media]
    videos = {_stem(each): each.address for each in media if each.kind == "video"}

    def paired(part: Part) -> Part:
        if isinstance(part, Medium) and part.kind == "audio" and _stem(part):
            return replace(part, sound_of=part.sound_of or videos.get(_stem(part)))
        return part

    return [replace(turn, parts=tuple(map(paired, turn.parts))) for turn in turns]


def _stem(medium: Medium) -> str:
    if not isinstance(medium.source, str):
        return ""
    return os.path.splitext(os.path.basename(medium.source))[0]


def _with_in_front(turns: list[Turn], media: list[Medium]) -> list[Turn]:
    if not media:
        return turns
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        raise _mismatch(0, media[0].kind, len(media))
    parts = [*_with_sounds_paired([*media]), *turns[first].parts]
    question = replace(turns[first], parts=tuple(part for part in parts if part != Text("")))
    return [*turns[:first], question, *turns[first + 1 :]]

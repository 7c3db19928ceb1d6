"""One call's arguments, sorted out: the conversations, their templates and their items."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from qwen_vl_safe._datasets.layouts import TAGS, text_of
from qwen_vl_safe._datasets.records import Chat
from qwen_vl_safe._inputs.chat import Conversation, Template, refuse_audio, split_template
from qwen_vl_safe._inputs.omni import is_sound_of_video, takes_audio
from qwen_vl_safe._inputs.records import Folder, chats_in
from qwen_vl_safe._inputs.sizing import GROUPS, SizingMode, sized_loader, split_defaults
from qwen_vl_safe._inputs.vision_inputs import in_step
from qwen_vl_safe._loader.handlers import Item, Loaded, sounds_in
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._request.kinds import KINDS, VISION_KINDS
from qwen_vl_safe._request.parts import parts_of
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

_SETTLED_HERE = ("text", "images", "videos", "video_metadata", "do_resize", "do_sample_frames")
_SOUND_OF_VIDEOS = ("use_audio_in_video", "load_audio_from_video")


@dataclass(frozen=True)
class Call:
    processor: Any
    loader: Loader
    conversations: list[Any]
    templates: list[Template]  # one for each conversation, since a record brings its own tools
    items: list[Item]  # with the call's defaults in their parts
    keywords: dict[str, Any]  # those for the processor

    def render(self, loaded: Sequence[Loaded[Any]]) -> tuple[Sequence[Conversation], list[str]]:
        """The conversations without their dropped parts, and the text of each."""
        slots = [each for each in loaded if not is_sound_of_video(each.item)]
        batch = in_step(self.conversations, slots, lambda item: {"type": item.kind, item.kind: ""})
        if not hasattr(self.processor, "feature_extractor"):
            refuse_audio(batch)
        kinds = KINDS if self.keywords.get("audio") is None else VISION_KINDS
        pairs = enumerate(zip(self.templates, batch, strict=True))
        return batch, [template.render_whole(each, n, kinds) for n, (template, each) in pairs]


def read_call(
    processor: Any,
    conversations: Any,
    /,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    add_generation_prompt: bool = False,
    sizing: SizingMode = "upstream",
    root: Folder | None = None,
    **processor_kwargs: Any,
) -> Call:
    """The arguments are those of ``prepare_inputs``."""
    defaults, keywords = split_defaults(processor_kwargs)
    sized = sized_loader(processor, sizing, defaults, options, on_repair)
    keywords, hears_videos = _checked(processor, keywords)
    _, for_processor = split_template(processor, keywords, add_generation_prompt)
    chats = chats_in(conversations, root)
    batch = [chat.messages for chat in chats]
    items = sized.items(batch)
    _warn_of_stray_tags(batch, items)
    loader = replace(sized.loader, options=_in_8_bits(sized.loader.options))
    if takes_audio(processor) and keywords.get("audio") is None:
        loader = replace(loader, sample_rate=processor.feature_extractor.sampling_rate)
        # A video's sound takes its range from the part that has the call's defaults.
        parts = {item.place: item.part for item in items}
        sounds = sounds_in(batch, hears_videos)
        items += [each._replace(part=parts.get(each.place, each.part)) for each in sounds]
    return Call(
        processor,
        loader,
        batch,
        [split_template(processor, _for(c, keywords), add_generation_prompt)[0] for c in chats],
        items,
        for_processor,
    )


@lru_cache(maxsize=8)
def _in_8_bits(options: Options) -> Options:
    """Asks for 8-bit frames, which give the same inputs and take a quarter of the memory."""
    return replace(options, dtype="uint8")


def _checked(processor: Any, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The keywords that go on, and whether the sound of videos is asked for."""
    kwargs = {**given, **{group: dict(given[group]) for group in GROUPS.values()}}
    hears_videos = False
    for keywords in (kwargs, *(kwargs[group] for group in GROUPS.values())):
        for name in _SETTLED_HERE:
            value = keywords.pop(name, None)
            if value is not None and value is not False:
                raise RequestError(
                    f"prepare_inputs samples and resizes the media itself, so {name} cannot go to "
                    "the processor; set fps, nframes, min_pixels or max_pixels on the content part "
                    "or on the call"
                )
        for name in _SOUND_OF_VIDEOS:
            hears_videos |= bool(keywords.pop(name, False))
    has_audio = kwargs.get("audio") is not None
    if (has_audio or hears_videos) and not hasattr(processor, "feature_extractor"):
        raise RequestError(f"{type(processor).__name__} takes no audio")
    if has_audio and hears_videos:
        raise RequestError("with use_audio_in_video, give audio in parts and not as a keyword")
    nested = kwargs.get("text_kwargs", {}) | kwargs.get("common_kwargs", {})
    defaults = {"padding": True, "return_tensors": "pt"}
    unset = {name: value for name, value in defaults.items() if name not in nested}
    return unset | _grouped(processor, kwargs), hears_videos


def _grouped(processor: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Moves flat keywords into their groups.

    transformers 4 silently ignores a flat keyword once its group is given, and we always give the
    groups.
    """
    grouped = dict(keywords)
    for group in GROUPS.values():
        for name in keywords.keys() & _names_in(group, type(processor)) - {"return_tensors"}:
            grouped[group] = {name: keywords[name], **grouped[group]}
            grouped.pop(name, None)
    return grouped


def _names_in(group: str, processor_type: type) -> frozenset[str]:
    """The keywords that belong to a group, with those that a model such as Omni adds to it."""
    import transformers
    from transformers.processing_utils import ImagesKwargs, VideosKwargs

    tables = [ImagesKwargs if group == GROUPS["image"] else VideosKwargs]
    # transformers 5 reads a model's own keywords when they are flat, and wants some of them so.
    if transformers.__version__.startswith("4."):
        for each in processor_type.__mro__:
            own = getattr(sys.modules.get(each.__module__), f"{each.__name__}Kwargs", None)
            if table := getattr(own, "__annotations__", {}).get(group):
                tables.append(table)
    return frozenset(name for table in tables for name in getattr(table, "__annotations__", ()))


def _for(chat: Chat, keywords: dict[str, Any]) -> dict[str, Any]:
    """The call's keywords, with a record's own tools and switches in the place of the call's."""
    own = _given(chat.keywords)
    switches = _given(own.pop("chat_template_kwargs", {}))
    shared = keywords.get("chat_template_kwargs") or {}
    kept = {name: value for name, value in keywords.items() if name not in switches}
    return {**kept, **own, "chat_template_kwargs": {**shared, **switches}}


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _warn_of_stray_tags(batch: Sequence[Conversation], items: Sequence[Item]) -> None:
    present = {(item.place.conversation, item.kind) for item in items if item.place}
    for number, conversation in enumerate(batch):
        parts = (part for m in conversation for part in parts_of(m) or [m.get("content")])
        for kind in (tag for part in parts for tag in TAGS.findall(text_of(part))):
            if (number, kind) not in present:
                warn_once(
                    f"a conversation has <{kind}> in its text and no {kind}, so the model sees "
                    "only the tag. If its record lists the media beside the messages, pass the "
                    "whole record.",
                    topic="tags",
                )

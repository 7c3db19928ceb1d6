"""One call's arguments, sorted out: the records, their templates, and what to load for them."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from qwen_vl_safe._inputs.chat import Template, split_template
from qwen_vl_safe._inputs.records import records_in, without_answer
from qwen_vl_safe._inputs.sizing import GROUPS, Defaults, SizingMode, sized_loader, split_defaults
from qwen_vl_safe._inputs.slots import Slot, slots_of
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._records.record import Medium, Purpose, Record
from qwen_vl_safe._records.roots import Folder
from qwen_vl_safe._request.kinds import KINDS, VISION_KINDS, Kind
from qwen_vl_safe._request.parts import Place
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import InvalidElementError, RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

Keywords = dict[str, Any]

_TAG = re.compile(f"<({'|'.join(VISION_KINDS)})>")
_FOR_LOADING = ("labels", "transform", "compact", "max_tokens")
_TEXT = "text_kwargs"
_SETTLED_HERE = ("text", "images", "videos", "video_metadata", "do_resize", "do_sample_frames")
_SOUND_OF_VIDEOS = ("use_audio_in_video", "load_audio_from_video")


@dataclass(frozen=True)
class Call:
    model: Model
    loader: Loader
    records: list[Record]
    templates: list[Template]  # one for each record, since a record brings its own tools
    slots: list[list[Slot]]  # likewise
    keywords: Keywords  # those for the processor

    @property
    def items(self) -> list[Item]:
        return [slot.item for own in self.slots for slot in own]

    @property
    def kinds(self) -> Collection[Kind]:
        """Those that are loaded here. The caller may hand sound to the processor itself."""
        return KINDS if self.keywords.get("audio") is None else VISION_KINDS

    def unloaded_sounds(self, number: int) -> list[Place]:
        if "audio" in self.kinds:
            return []
        return [
            Place(number, position, index)
            for position, turn in enumerate(self.records[number].turns)
            for index, part in enumerate(turn.parts)
            if isinstance(part, Medium) and part.kind == "audio"
        ]


@dataclass(frozen=True)
class Setup:
    """All of a call but its records, so that it can serve many."""

    model: Model
    loader: Loader
    defaults: Defaults
    template: Template  # for a record with no tools or switches of its own
    keywords: Keywords  # for the template and the processor
    for_processor: Keywords
    hears_videos: bool

    def call(self, records: Sequence[Record]) -> Call:
        is_prompt = self.template.keywords["add_generation_prompt"]
        records = [without_answer(each) if is_prompt else each for each in records]
        templates, slots = [], []
        for number, record in enumerate(records):
            _require_usable(record, number, self.model, self.hears_videos)
            template = self.template
            if record.tools or record.switches:
                keywords = _for(record, self.keywords)
                template, _ = split_template(self.model.processor, keywords, is_prompt)
            templates.append(template)
            slots.append(slots_of(record, number, self.defaults, self.hears_videos))
        if self.keywords.get("audio") is not None:
            slots = [[slot for slot in own if slot.item.kind != "audio"] for own in slots]
        return Call(self.model, self.loader, records, templates, slots, self.for_processor)


def read_call(
    processor: Processor, conversations: object, /, *, root: Folder | None = None, **keywords: Any
) -> Call:
    """The arguments are those of ``prepare_inputs``."""
    return set_up(processor, **keywords).call(records_in(conversations, root))


def set_up(
    processor: Processor,
    /,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    add_generation_prompt: bool = False,
    sizing: SizingMode = "upstream",
    **processor_kwargs: Any,
) -> Setup:
    model = Model(processor)
    defaults, keywords = split_defaults(processor_kwargs)
    loader, defaults = sized_loader(model, sizing, defaults, options, on_repair)
    keywords, hears_videos = _checked(model, keywords, add_generation_prompt)
    template, for_processor = split_template(processor, keywords, add_generation_prompt)
    if template.keywords.get("tools") and "tools" not in template.names:
        raise RequestError("the chat template ignores tools; pass a chat_template that shows them")
    loader = replace(loader, options=_in_8_bits(loader.options))
    return Setup(model, loader, defaults, template, keywords, for_processor, hears_videos)


def set_up_for_measuring(processor: Processor, keywords: Keywords) -> Setup:
    """From all the keywords of ``prepare_inputs``, of which some bear only on loading."""
    return set_up(processor, **{k: v for k, v in keywords.items() if k not in _FOR_LOADING})


def _require_usable(record: Record, number: int, model: Model, hears_videos: bool) -> None:
    if record.purpose is Purpose.MEDIA:
        raise InvalidElementError(
            f"the record has no conversation, only media and the columns {list(record.unread)}; "
            "give it a question and an answer, for instance with `convert`"
        )
    if model.family.hearing is None and any(each.kind == "audio" for each in record.media):
        raise InvalidElementError(
            f"conversation {number} has an audio part, and the processor takes no audio"
        )
    if record.hears_videos and not hears_videos:
        raise InvalidElementError(
            "the record asks for the sound of its video; pass use_audio_in_video=True, with an "
            "Omni processor"
        )
    if record.is_verbatim:
        _warn_of_stray_tags(record)


@lru_cache(maxsize=8)
def _in_8_bits(options: Options) -> Options:
    """Asks for 8-bit frames, which give the same inputs and take a quarter of the memory."""
    return replace(options, dtype="uint8")


def _checked(model: Model, given: Keywords, is_prompt: bool) -> tuple[Keywords, bool]:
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
    if (has_audio or hears_videos) and model.family.hearing is None:
        raise RequestError(f"{type(model.processor).__name__} takes no audio")
    if has_audio and hears_videos:
        raise RequestError("with use_audio_in_video, give audio in parts and not as a keyword")
    nested = kwargs.get("text_kwargs", {}) | kwargs.get("common_kwargs", {})
    defaults: Keywords = {"padding": True, "return_tensors": "pt"}
    if is_prompt:  # ``generate`` goes on from the last token, which must not be padding
        defaults["padding_side"] = "left"
    unset = {name: value for name, value in defaults.items() if name not in nested}
    kwargs = unset | kwargs
    groups = [*GROUPS.values()]
    hearing = model.family.hearing
    if hearing is not None and not has_audio:
        # Left flat, the text's max_length would cut the sound too.
        groups.insert(0, _TEXT)
        kwargs[_TEXT] = dict(kwargs.get(_TEXT) or {})
        if not hearing.cuts_long_sound:  # transformers 4 would, by an oversight
            kwargs["audio_kwargs"] = {"truncation": False, **(kwargs.get("audio_kwargs") or {})}
    return _grouped(model.processor, kwargs, groups), hears_videos


def _grouped(processor: Processor, keywords: Keywords, groups: list[str]) -> Keywords:
    """Moves flat keywords into their groups.

    transformers 4 silently ignores a flat keyword once its group is given, and we always give the
    groups.
    """
    grouped = dict(keywords)
    for group in groups:
        for name in keywords.keys() & _names_in(group, type(processor)) - {"return_tensors"}:
            grouped[group] = {name: keywords[name], **grouped[group]}
            grouped.pop(name, None)
    return grouped


def _names_in(group: str, processor_type: type) -> frozenset[str]:
    """The keywords that belong to a group, with those that a model such as Omni adds to it."""
    import transformers
    from transformers.processing_utils import ImagesKwargs, TextKwargs, VideosKwargs

    usual = {GROUPS["image"]: ImagesKwargs, GROUPS["video"]: VideosKwargs, _TEXT: TextKwargs}
    tables = [usual[group]]
    # transformers 5 reads a model's own keywords when they are flat, and wants some of them so.
    if transformers.__version__.startswith("4."):
        for each in processor_type.__mro__:
            own = getattr(sys.modules.get(each.__module__), f"{each.__name__}Kwargs", None)
            if table := getattr(own, "__annotations__", {}).get(group):
                tables.append(table)
    return frozenset(name for table in tables for name in getattr(table, "__annotations__", ()))


def _for(record: Record, keywords: Keywords) -> Keywords:
    """The call's keywords, with a record's own tools and switches in the place of the call's."""
    kept = {name: value for name, value in keywords.items() if name not in record.switches}
    kept["chat_template_kwargs"] = {**(kept.get("chat_template_kwargs") or {}), **record.switches}
    if record.tools:
        kept["tools"] = list(record.tools)
    return kept


def _warn_of_stray_tags(messages: Record) -> None:
    """A call's own text stays text, as in transformers. A record with such a tag is refused."""
    tagged = {tag for turn in messages.turns for tag in _TAG.findall(turn.text)}
    for kind in tagged - {each.kind for each in messages.media}:
        warn_once(
            f"a conversation has <{kind}> in its text and no {kind}, so the model sees only the "
            "tag. If its record lists the media beside the messages, pass the whole record.",
            topic="tags",
        )

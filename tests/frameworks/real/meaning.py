"""Compares what a trainer and ``ChatDataset`` make of the trainer's own example records.

Each side's tensors are read back into one transcript, which has the turns, the media in order and
the learned text:

    <|im_start|>user
    [image 3]Who?<|im_end|>
    <|im_start|>assistant
    ⟦Me.<|im_end|>⟧

The two must be equal, but for the ``Difference`` and ``Refusal`` cases that a test lists.
"""

import base64
import difflib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import qwen_vl_safe as safe
from tests.support import omni, sounds

_KINDS = {"jpg": "image", "jpeg": "image", "png": "image", "mp4": "video", "avi": "video"}
_KINDS |= dict.fromkeys(("wav", "mp3", "flac"), "audio")
_SOURCE = re.compile(rf'(?<=[">])[\w:/.-]+\.({"|".join(_KINDS)})(?=["<])|\{{base64_encoded\}}')
THUMBNAIL = (100, 70)
_NUMBERS, _GREY_STEP, _SOUND_STEP_S = 20, 12, 0.5
_MARKS = {"image": "vision", "video": "vision", "audio": "audio"}

# It writes tools, calls and results as Qwen3-VL's released template does. Like that one, it shows
# only the text of an answer, and does not read ``reasoning_content``.
_WITH_TOOLS = r"""
{%- macro shown(message) %}
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{% for part in message.content %}
    {%- if part.type == 'text' %}{{ part.text }}
    {%- elif message.role != 'assistant' %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>
    {%- endif %}
  {%- endfor %}{% endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
  {{- '<|im_start|>system\n' }}
  {%- if has_system %}{{ shown(messages[0]) }}{{ '\n\n' if tools else '' }}{% endif %}
  {%- if tools %}
    {{- '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>' }}
    {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
    {{- '\n</tools>\n\nFor each function call, return a json object with function name and ' }}
    {{- 'arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n' }}
    {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages if message.role != 'system' %}
  {%- if message.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
    {{- '\n<tool_response>\n' + shown(message) + '\n</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {%- else %}
    {{- '<|im_start|>' + message.role + '\n' + shown(message) }}
    {%- for call in message.tool_calls or [] %}
      {{- '\n' if message.content or not loop.first else '' }}
      {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}"""
# The released templates of Qwen2.5-VL and Qwen2.5-Omni start so.
_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)


class Difference(NamedTuple):
    """``rewrite`` turns the trainer's transcript into ours, for the records that it is about."""

    name: str
    rewrite: Callable[[str], str]
    is_about: Callable[[dict], object] = lambda record: True


class Refusal(NamedTuple):
    """The records that it is about must be refused, with ``cause`` in the message."""

    name: str
    cause: str
    is_about: Callable[[dict], object]


def replacing(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.DOTALL)


# Generation stops at <|im_end|>, so what follows it is never asked for.
LINE_BREAK = Difference(
    "it learns the line break after an answer's end", replacing(r"(<\|im_end\|>)\n⟧", r"\1⟧\n")
)
# Both trainers append the tools to the system's text even if there is none.
BLANK_LINE = Difference(
    "it puts a blank line before the tools, and Qwen's template does not",
    replacing(r"^(<\|im_start\|>system\n)\n\n(# Tools)", r"\1\2"),
    lambda record: "tools" in record,
)
UNDESIRABLE = Refusal(
    "an undesirable answer",
    "marks as not to be learned",
    lambda record: record.get("label") is False,
)


def checkout(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a checkout", allow_module_level=True)
    return Path(os.environ[variable])


def save_processor(family, folder):
    """A tiny processor and a config. The trainers have Omni's released tokens built in."""
    if family == "Qwen2_5Omni":
        released = {"image": "<|IMAGE|>", "video": "<|VIDEO|>"}
        released |= {"vision_bos": "<|vision_bos|>", "vision_eos": "<|vision_eos|>"}
        processor = omni.make_processor(family, omni.TOKENS | released)
        for name, token in released.items():
            processor.chat_template = processor.chat_template.replace(omni.TOKENS[name], token)
        settings = omni.thinker_settings(processor, family)
        config = transformers.Qwen2_5OmniConfig(thinker_config=settings)
    else:
        processor = omni._TINY["make_processor"](family)
        config = omni._TINY["make_model"](processor, family).config
    # With a lower limit than the released one, we would shrink a photo that ms-swift does not.
    processor.image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=processor.image_processor.patch_size, min_pixels=56**2, max_pixels=3584**2
    )
    if family == "Qwen3VL":
        processor.chat_template = _WITH_TOOLS
    else:
        processor.chat_template = _DEFAULT_SYSTEM + processor.chat_template
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    return processor


def with_local_media(text, folder, size=THUMBNAIL):
    """A file's text, with a generated file for each medium that it names, even twice.

    A picture's grey and a sound's length give its number. It keeps its stem, by which a sound is
    paired with its video.
    """
    numbers = itertools.cycle(range(1, _NUMBERS))

    def generate(source):
        number, kind = next(numbers), _KINDS[source[1] or "png"]
        suffix = {"image": ".png", "video": ".mp4", "audio": ".wav"}[kind]
        path = (folder / f"{number}-{size[0]}" / Path(source[0]).name).with_suffix(suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", size, (number * _GREY_STEP,) * 3)
        if kind == "image":
            picture.save(path)
        elif kind == "video":
            _write_video(path, picture)
        else:
            sounds.write(path, "pcm_s16le", 16_000, "mono", seconds=number * _SOUND_STEP_S)
        return str(path) if source[1] else base64.b64encode(path.read_bytes()).decode()

    return _SOURCE.sub(generate, text)


def _write_video(path, picture):
    with av.open(str(path), "w") as out:
        stream = out.add_stream("libx264", rate=4, width=picture.width, height=picture.height)
        for _ in range(8):
            out.mux(stream.encode(av.VideoFrame.from_image(picture)))
        out.mux(stream.encode())


def name_of_image(path):
    return f"[image {Image.open(path).getpixel((0, 0))[0] // _GREY_STEP}]"


def transcript(inputs, processor):
    ids, labels = (torch.as_tensor(inputs[key]).flatten() for key in ("input_ids", "labels"))
    is_learned = labels != -100
    assert labels[is_learned].equal(ids[is_learned])
    text = ""
    pairs = zip(ids.tolist(), is_learned.tolist(), strict=True)
    for learned, run in itertools.groupby(pairs, lambda pair: pair[1]):
        piece = processor.tokenizer.decode([token for token, _ in run])
        text += f"⟦{piece}⟧" if learned else piece
    for kind in _MARKS:
        for number, steps in _media_in(inputs, kind, processor):
            text, found = _place_of(kind, steps, processor).subn(f"[{kind} {number}]", text, 1)
            assert found, f"the {kind} {number} has no place in {text}"
    return text


def _media_in(inputs, kind, processor):
    """The number of each medium of this kind, and its steps in time."""
    if kind == "audio":
        for mask in inputs.get("feature_attention_mask", ()):
            yield round(int(mask.sum()) / 100 / _SOUND_STEP_S), 1
        return
    grids = inputs.get(f"{kind}_grid_thw")
    if grids is None:
        return
    patches = inputs["pixel_values" if kind == "image" else "pixel_values_videos"]
    part = getattr(processor, f"{kind}_processor")
    for grid, own in zip(grids, patches.split(grids.prod(1).tolist()), strict=True):
        grey = (float(own[:, 0].mean()) * part.image_std[0] + part.image_mean[0]) * 255
        yield int(np.rint(grey / _GREY_STEP)), int(grid[0])


def _place_of(kind, steps, processor):
    """A medium's tokens. Sizes and frames are each trainer's own, and other tests compare them."""
    start = rf"<\|{_MARKS[kind]}_(?:start|bos)\|>"
    end = rf"<\|{_MARKS[kind]}_(?:end|eos)\|>"
    pads = f"(?:{re.escape(getattr(processor, f'{kind}_token'))})+"
    timed = rf"(?:<[\d.]+ seconds>{start}{pads}{end}){{{steps}}}"
    # In an answer, the marks around the pads are learned and the pads are not.
    return re.compile(f"{start}{timed}{end}|{timed}|{start}(?:{pads}|⟧{pads}⟦){end}")


class Comparison:
    """Counts how the records of some files come out, and keeps what no case explains."""

    def __init__(self, differences, refusals):
        self.differences, self.refusals = differences, refusals
        self.counts, self.unexplained = Counter(), []

    def add_file(self, path, records, processor, by_trainer):
        """``by_trainer`` gives the trainer's transcript for a record's number."""
        dataset = safe.ChatDataset(path, processor)
        assert len(dataset) == len(records)
        for number, record in enumerate(records):
            refusal = next((each for each in self.refusals if each.is_about(record)), None)
            try:  # indexing would give a stand-in for a record that is refused
                ours = transcript(dataset._load(number), processor)
            except safe.InvalidElementError as error:
                fault = self._refused(str(error), refusal)
            else:
                if refusal is None:
                    fault = self._loaded(ours, by_trainer(number), record)
                else:
                    fault = f"it is not refused as {refusal.name}, and gives {ours}"
            if fault:
                self.unexplained.append(f"{path.name}, record {number}: {record!s:.300}\n{fault}")

    def _refused(self, message, refusal):
        if refusal is None or refusal.cause not in message:
            return f"refused: {message}"
        self.counts.update(["refused", refusal.name])
        return None

    def _loaded(self, ours, theirs, record):
        self.counts["loaded"] += 1
        explained = []
        for difference in self.differences:
            rewritten = difference.rewrite(theirs) if difference.is_about(record) else theirs
            if rewritten != theirs:
                explained.append(difference.name)
            theirs = rewritten
        self.counts.update(explained)
        self.counts["same, but for that line break"] += explained in ([], [LINE_BREAK.name])
        lines = (text.split("\n") for text in (theirs, ours))
        return "\n".join(difflib.unified_diff(*lines, "trainer", "ours", n=1, lineterm=""))

    def assert_all_explained(self):
        """A case that explains nothing is an error too, so that the lists stay true."""
        print(dict(self.counts))
        assert not self.unexplained, "\n\n".join(self.unexplained)
        cases = [*self.differences, *self.refusals]
        assert not [each.name for each in cases if not self.counts[each.name]]
        assert self.counts["loaded"]

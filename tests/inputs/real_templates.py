"""Processors with Qwen's released chat templates, which TRL's wheel carries."""

import functools
import importlib.util
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
from examples import tiny_qwen  # noqa: E402

TEMPLATES = {"2.5": "qwen2_5_vl", "3": "qwen3_vl", "3.5": "qwen3_5_think"}
# As in the real vocabulary, a word and a run of line breaks (Ċ) are single tokens.
MERGES = (*(("assistant"[:n], "assistant"[n]) for n in range(1, 9)), ("Ċ", "Ċ"))


@functools.cache
def template(name):
    trl = importlib.util.find_spec("trl")  # not imported: it is installed without its dependencies
    if trl is None:
        pytest.skip("TRL is not installed")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def make_processor(version, image_pixels=(56 * 56, 200_000), video_pixels=None, **video_settings):
    is_old = version == "2.5"
    patch_size = 14 if is_old else 16
    least, most = video_pixels or ((56 * 56, 20_000) if is_old else (4096, 150_000))
    videos = transformers.Qwen2VLVideoProcessor if is_old else transformers.Qwen3VLVideoProcessor
    return (transformers.Qwen2_5_VLProcessor if is_old else transformers.Qwen3VLProcessor)(
        image_processor=transformers.Qwen2VLImageProcessor(
            patch_size=patch_size, min_pixels=image_pixels[0], max_pixels=image_pixels[1]
        ),
        tokenizer=tiny_qwen.make_tokenizer(MERGES),
        video_processor=videos(
            patch_size=patch_size,
            size={"shortest_edge": least, "longest_edge": most},
            **video_settings,
        ),
        chat_template=template(TEMPLATES[version]),
    )


shared_processor = functools.cache(make_processor)


def turn(role, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content, **fields}


def by_transformers(processor, conversations, template_keywords=None, **keywords):
    """transformers' own result. Its two lines take the processor's keywords in different ways."""
    if not transformers.__version__.startswith("4."):
        keywords = {"processor_kwargs": keywords}
    return processor.apply_chat_template(
        conversations,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **(template_keywords or {}),
        **keywords,
    )


def learned(processor, inputs, row=0):
    return processor.tokenizer.decode([int(each) for each in inputs["labels"][row] if each != -100])

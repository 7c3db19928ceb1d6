"""prepare_inputs and Collator with sound, on tiny Omni models."""

import functools
from pathlib import Path

import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from tests.inputs.real_templates import transformers, turn

omni = pytest.importorskip("tests.support.omni")
processor_for = functools.cache(omni.make_processor)
every_family = pytest.mark.parametrize("family", omni.FAMILIES)
ANSWER = turn("assistant", "Music.")


def clip(sounds, name="aac.mp4", **keys):
    return {"type": "video", "video": sounds(name), "video_end": 3, "max_pixels": 64 * 64} | keys


def count(processor, inputs, kind):
    token = processor.tokenizer.convert_tokens_to_ids(omni.TOKENS[kind])
    return int((inputs["input_ids"] == token).sum())


@every_family
def test_an_audio_part_gives_what_the_processor_makes_of_its_samples(sounds, family):
    processor = processor_for(family)
    part = {"type": "audio", "audio": sounds("stereo.mp3"), "audio_end": 2.5}
    messages = [turn("user", part, "What is it?")]
    text = processor.apply_chat_template(messages, tokenize=False)
    expected = processor(text=text, audio=[safe.fetch_audio(part)], return_tensors="pt")
    inputs = safe.prepare_inputs(processor, messages)
    assert inputs.keys() == expected.keys()
    assert all(torch.equal(inputs[key], expected[key]) for key in expected)


@every_family
def test_a_batch_with_every_kind_takes_a_training_step(sounds, family):
    processor, picture = processor_for(family), Image.new("RGB", (64, 64), "red")
    talk = {"type": "audio", "audio": sounds("mono.wav"), "audio_end": 2}
    questions = [[talk, "Who?"], [clip(sounds)], ["Text."]]
    # In transformers 4.57, Qwen3-Omni itself fails on a batch with both images and videos.
    if family == "Qwen2_5Omni" or not transformers.__version__.startswith("4."):
        questions[1].append({"type": "image", "image": picture})
    batch = [[turn("user", *parts), ANSWER] for parts in questions]
    prepare = functools.partial(
        safe.prepare_inputs,
        processor,
        labels="assistant",
        use_audio_in_video=True,
        padding_side="right",
    )
    collated, together = safe.Collator(processor)([*map(prepare, batch)]), prepare(batch)
    assert collated.keys() == together.keys()
    for key in together.keys() - {"input_features"}:  # whose padding differs, and is masked
        assert torch.equal(*map(torch.as_tensor, (collated[key], together[key]))), key
    assert collated["feature_attention_mask"].sum(1).tolist() == [200, 300]
    assert processor.decode(collated["labels"][collated["labels"] >= 0]).count("Music.") == 3

    torch.manual_seed(0)
    model = omni.make_thinker(processor, family)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    before = model(**collated).loss
    before.backward()
    moved = [name for name, w in model.named_parameters() if w.grad is not None and w.grad.any()]
    assert all(any(tower in name for name in moved) for tower in ("audio_tower.", "visual."))
    optimizer.step()
    assert model(**collated).loss < before


@every_family
def test_each_videos_sound_is_woven_in_at_its_own_rate(sounds, family):
    processor = processor_for(family)
    parts = [clip(sounds, fps=4, video_end=6), clip(sounds, "opus.webm", fps=1, video_end=6)]

    def ids(*parts):
        inputs = safe.prepare_inputs(processor, [turn("user", *parts)], use_audio_in_video=True)
        return processor.decode(inputs["input_ids"][0]).partition("\n")[2].partition("<|im_end")[0]

    assert ids(*parts) == ids(parts[0]) + ids(parts[1])
    assert "<|AUDIO|><|video_pad|>" in ids(parts[0])


@every_family
def test_max_tokens_counts_the_sound(sounds, family):
    processor = processor_for(family)
    talk = {"type": "audio", "audio": sounds("mono.wav")}
    record = [turn("user", talk, clip(sounds, max_pixels=400_000)), ANSWER]
    keywords = {"use_audio_in_video": True}
    whole = safe.prepare_inputs(processor, record, **keywords)
    assert safe.ChatDataset([record], processor, **keywords).lengths == [whole["input_ids"].numel()]
    limit = whole["input_ids"].numel() - 100
    fitted = safe.prepare_inputs(processor, record, max_tokens=limit, **keywords)
    assert fitted["input_ids"].numel() <= limit
    assert count(processor, fitted, "audio") == count(processor, whole, "audio") > 100


def test_a_record_with_audio_tags_and_a_video_without_sound(sounds, videos):
    processor = processor_for("Qwen2_5Omni")
    record = {"messages": [{"role": "user", "content": "<audio>Who?"}], "audios": ["mono.wav"]}
    inputs = safe.prepare_inputs(processor, record, root=Path(sounds("mono.wav")).parent)
    assert inputs["feature_attention_mask"].sum() == 800

    silent = [turn("user", clip(videos, "plain.mp4"), "What?")]
    prepare = functools.partial(safe.prepare_inputs, processor, silent, use_audio_in_video=True)
    with pytest.raises(safe.EmptyVideoError, match="no sound track"):
        prepare()
    filled = prepare(options=safe.Options(on_unreadable="placeholder"))
    assert filled["feature_attention_mask"].sum() == 300 and count(processor, filled, "video")
    dropped = prepare(options=safe.Options(on_unreadable="drop"))
    assert count(processor, dropped, "video") == count(processor, dropped, "audio") == 0


def test_each_video_gets_its_own_rate():
    processor, frames = processor_for("Qwen2_5Omni"), [Image.new("RGB", (64, 64))] * 4
    parts = [{"type": "video", "video": frames, "sample_fps": rate} for rate in (8, 1)]
    inputs = safe.prepare_inputs(processor, [turn("user", *parts)])
    assert list(inputs["video_second_per_grid"]) == [0.25, 2]
    assert safe.Collator(processor)([inputs] * 2)["video_second_per_grid"].tolist() == [0.25, 2] * 2


def test_a_keyword_that_only_the_omni_processor_knows_reaches_it(sounds):
    processor, messages = processor_for("Qwen2_5Omni"), [turn("user", clip(sounds))]
    prepare = functools.partial(safe.prepare_inputs, processor, messages, use_audio_in_video=True)
    ids = prepare(seconds_per_chunk=1.0)["input_ids"]
    assert torch.equal(ids, prepare(videos_kwargs={"seconds_per_chunk": 1.0})["input_ids"])
    assert not torch.equal(ids, prepare()["input_ids"])

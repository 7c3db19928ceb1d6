"""Real processors and tiny models."""

import copy
import functools
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen_vl_safe as safe
from tests.support.calls import chat

pytest.importorskip("transformers")
from examples import tiny_qwen

make_processor = functools.cache(tiny_qwen.make_processor)
FAMILIES = list(tiny_qwen.PATCH_SIZES)
SMALL = {"min_pixels": 64 * 64, "max_pixels": 128 * 128}


def stamps(inputs):
    text = make_processor("Qwen3VL").decode(inputs["input_ids"][0])
    return [float(found) for found in re.findall(r"<([\d.]+) seconds>", text)]


def train_briefly(processor, family, inputs):
    torch.manual_seed(0)
    model = tiny_qwen.make_model(processor, family)
    optimiser, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(3):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert model.model.visual.patch_embed.proj.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_training_steps_on_the_drop_in_output_and_on_prepare_inputs(family, videos, images):
    processor = make_processor(family)
    messages = chat(
        {"type": "video", "video": videos("plain.mp4"), **SMALL},
        {"type": "image", "image": images("cut_half_baseline.jpg"), **SMALL},
    )
    stills, clips, kwargs = safe.process_vision_info(
        messages, True, True, tiny_qwen.PATCH_SIZES[family]
    )
    by_hand = processor(
        text=[processor.apply_chat_template(messages, tokenize=False)],
        images=stills,
        videos=[frames for frames, _ in clips],
        video_metadata=[metadata for _, metadata in clips],
        do_resize=False,
        return_tensors="pt",
        **kwargs,
    )
    train_briefly(processor, family, by_hand)
    ours = safe.prepare_inputs(processor, messages)
    assert ours.keys() == by_hand.keys() and all(
        torch.equal(ours[key], by_hand[key]) for key in ours
    )


@pytest.mark.parametrize("return_tensors", ["pt", None])
def test_mixed_rates_on_qwen_2_5(videos, jpeg, return_tensors):
    batch = [chat({"video": videos("plain.mp4"), "fps": rate, **SMALL}) for rate in (1, 4)]
    batch += [chat({"video": [jpeg()] * 4, "sample_fps": 0.5, "raw_fps": 30}), chat()]
    inputs = safe.prepare_inputs(make_processor("Qwen2_5_VL"), batch, return_tensors=return_tensors)
    assert list(inputs["second_per_grid_ts"]) == [2.0, 0.5, 4.0]
    assert inputs["video_grid_thw"][:, 0].tolist() == [3, 12, 2] and len(inputs["input_ids"]) == 4


def test_qwen_3_timestamps(videos, jpeg):
    def of(**part):
        return stamps(safe.prepare_inputs(make_processor("Qwen3VL"), chat({**part, **SMALL})))

    assert of(video=videos("plain.mp4"), fps=1) == [0.6, 3.0, 5.4]
    assert of(video=videos("plain.mp4"), video_start=2, video_end=5, nframes=4) == [2.5, 4.5]
    assert of(video=[jpeg()] * 6, sample_fps=1, raw_fps=30) == [0.5, 2.5, 4.5]
    assert of(video=videos("vfr.mkv"), nframes=4) == [1.8, 9.0]  # evenly over its 11 s


def test_dropping_keeps_text_and_media_in_step(images):
    messages = chat(
        {"type": "video", "video": []},
        {"type": "text", "text": "and", "image": None},
        {"type": "image", "image": images("baseline.jpg"), "video": None, **SMALL},
        {"image": "absent.jpg"},
    )
    before, options = copy.deepcopy(messages), safe.Options(on_unreadable="drop")
    loaded = safe.load_vision(messages, image_patch_size=16, options=options)
    assert [part["type"] for part in loaded.conversations[0]["content"]] == [
        "text",
        "image",
        "text",
    ]
    assert (len(loaded.images), loaded.videos) == (1, []) and [r.kind for r in loaded.repairs] == [
        "dropped"
    ] * 2
    processor = make_processor("Qwen3VL")
    inputs = safe.prepare_inputs(processor, messages, options=options, add_generation_prompt=True)
    text = processor.decode(inputs["input_ids"][0])
    assert (
        text.count("<|vision_start|>") == 1 and text.endswith("assistant\n") and messages == before
    )
    assert safe.count_vision_tokens(messages, image_patch_size=16, options=options) == [
        0,
        text.count("<|image_pad|>"),
        0,
    ]


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_placeholders_train(family):
    processor, options = make_processor(family), safe.Options(on_unreadable="placeholder")
    messages = chat({"video": [], **SMALL}, {"image": "absent.jpg", "max_pixels": "x"})
    inputs = safe.prepare_inputs(processor, messages, options=options)
    train_briefly(processor, family, inputs)
    counts = [
        int((inputs["input_ids"] == i).sum())
        for i in (processor.video_token_id, processor.image_token_id)
    ]
    assert (
        safe.count_vision_tokens(
            messages, image_patch_size=tiny_qwen.PATCH_SIZES[family], options=options
        )
        == counts
    )


@pytest.mark.parametrize(
    "keywords", [{"do_resize": True}, {"videos_kwargs": {"do_sample_frames": True}}]
)
def test_keywords_that_would_be_ignored_are_refused(keywords):
    with pytest.raises(safe.RequestError, match="on the content part"):
        safe.prepare_inputs(make_processor("Qwen3VL"), chat(), **keywords)


@settings(max_examples=100)
@given(st.data(), st.sampled_from(FAMILIES))
def test_token_counts_equal_the_processors(videos, jpeg, data, family):
    sides = st.integers(30, 400)
    frame = jpeg(0, (data.draw(sides), data.draw(sides)))
    names = videos.named("valid") + videos.named("damaged")
    kind, source = data.draw(
        st.sampled_from([("image", frame), ("image", np.zeros((50, 90, 3), np.uint8))])
        | st.integers(1, 5).map(lambda count: ("video", [frame] * count))
        | st.sampled_from(names).map(lambda name: ("video", videos(name)))
    )
    keys = data.draw(
        st.fixed_dictionaries(
            {"max_pixels": st.integers(4000, 60_000)},
            optional={"fps": st.floats(0.3, 3), "video_end": st.floats(1, 9)},
        )
    )
    messages, processor = chat({kind: source, **keys}), make_processor(family)
    tokens = safe.prepare_inputs(processor, messages)["input_ids"] == getattr(
        processor, f"{kind}_token_id"
    )
    assert safe.count_vision_tokens(messages, image_patch_size=tiny_qwen.PATCH_SIZES[family]) == [
        tokens.sum()
    ]

"""Packed, blank-image and compact batches against the padded one, on tiny real models."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from tests.inputs.real_templates import tiny_qwen, transformers, turn

LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_scaling": {
        "rope_type": "default",
        "mrope_section": [2, 3, 3],
        "partial_rotary_factor": 1.0,
    },
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "Qwen2VL": {},
    "Qwen2_5_VL": {},
    "Qwen3VL": {},
    "Qwen3VLMoe": EXPERTS,
    "Qwen3_5": LINEAR,
}
SMALL = {"min_pixels": 32 * 32, "max_pixels": 100 * 100}


@functools.cache
def processor_of(family):
    return tiny_qwen.make_processor(family if family in tiny_qwen.PATCH_SIZES else "Qwen3VL")


def new_model(family, attention="sdpa"):
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    # With the usual small weights, attention is nearly even and a wrong position would not show.
    model = tiny_qwen.make_model(
        processor_of(family), family, initializer_range=0.2, **FAMILIES[family]
    )
    model.set_attn_implementation(attention)
    return model


@functools.cache
def prepared_model(family, attention="sdpa"):
    return safe.accept_compact(new_model(family, attention), processor_of(family))


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def image(height=64, width=96):
    return {"type": "image", "image": noise(height, width)}


def video(frames=4, sample_fps=2.0):
    return {"type": "video", "video": list(noise(frames, 64, 128)), "sample_fps": sample_fps}


def chat(*parts, answer="Yes."):
    return [turn("user", *parts), turn("assistant", answer)]


def samples_of(family, chats, **keywords):
    keywords = {"labels": "assistant", **SMALL, **keywords}
    return [safe.prepare_inputs(processor_of(family), each, **keywords) for each in chats]


def outcome(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([loss.detach()[None], *(each.flatten() for each in gradients)])


def assert_alike(ours, right):
    torch.testing.assert_close(ours, right, rtol=1e-4, atol=2e-5 * float(right[1:].abs().max()))


TEXT = st.text("abc ?", min_size=1, max_size=12)
PARTS = st.one_of(
    TEXT,
    st.builds(image, st.sampled_from([32, 64, 100]), st.sampled_from([32, 96])),
    st.builds(video, st.integers(1, 6), st.sampled_from([0.5, 1.0, 3.0])),
)
CHATS = st.builds(
    lambda parts, answer: chat(*parts, answer=answer), st.lists(PARTS, min_size=1, max_size=3), TEXT
)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(
    chats=st.lists(CHATS, min_size=2, max_size=4),
    attention=st.sampled_from(["sdpa", "eager"]),
    multiple=st.sampled_from([None, 16]),
    side=st.sampled_from(["right", "left"]),
)
def test_every_batch_gives_the_padded_loss_and_gradients(family, chats, attention, multiple, side):
    model, processor = prepared_model(family, attention), copy.deepcopy(processor_of(family))
    processor.tokenizer.padding_side = side
    texts = [chat(each[1]["content"][0]["text"]) for each in chats]
    for conversations in (chats, texts):
        floats, compact = (samples_of(family, conversations, compact=c) for c in (False, True))
        right = outcome(model, safe.Collator(processor)(floats))
        assert torch.equal(outcome(model, safe.Collator(processor)(compact)), right)
        for padding_free in (False,) if family == "Qwen3_5" else (False, True):
            batch = safe.Collator(
                processor,
                config=model.config,
                padding_free=padding_free,
                pad_to_multiple_of=multiple,
                blank_image=True,
            )([compact[0], compact[1:]])
            rows, width = batch["input_ids"].shape
            assert rows == (1 if padding_free else len(chats)) and width % (multiple or 1) == 0
            assert_alike(outcome(model, batch), right)
            assert model.model.visual.patch_embed.proj.weight.grad is not None


def test_in_one_row_no_sample_sees_or_learns_another():
    model, processor = prepared_model("Qwen2_5_VL"), processor_of("Qwen2_5_VL")
    collate = safe.Collator(processor, config=model.config, padding_free=True)
    # The first sample has two rows, of which one is padded.
    samples = samples_of("Qwen2_5_VL", [[chat(video(6, 0.5)), chat("Hi")], chat(image(), video())])
    for sample in samples:
        sample["labels"] = sample["input_ids"].masked_fill(sample["attention_mask"] == 0, -100)
    batch, right = collate(samples), outcome(model, safe.Collator(processor)(samples))
    assert batch["input_ids"].numel() == sum(each["attention_mask"].sum() for each in samples)
    assert_alike(outcome(model, batch), right)
    for wrong in ({"position_ids": None}, {"attention_mask": torch.ones_like(batch["input_ids"])}):
        with pytest.raises((AssertionError, IndexError)):  # the second, below torch 2.6
            assert_alike(outcome(model, {**batch, **wrong}), right)


def test_padding_free_is_refused_where_samples_would_not_stay_apart():
    processor = processor_of("Qwen3VL")
    configs = {"config=model.config": None, "only qwen2_vl": transformers.LlavaConfig()}
    if hasattr(transformers, "Qwen3_5Config"):
        configs["linear attention"] = transformers.Qwen3_5Config()
    for cause, config in configs.items():
        with pytest.raises(safe.RequestError, match=cause):
            safe.Collator(processor, config=config, padding_free=True)


def test_a_blank_image_is_only_for_text_and_leaves_a_prompt_last():
    model, processor = prepared_model("Qwen3VL"), copy.deepcopy(processor_of("Qwen3VL"))
    processor.tokenizer.padding_side = "left"
    plain, blank = safe.Collator(processor), safe.Collator(processor, blank_image=True)
    assert "pixel_values" not in blank(samples_of("Qwen3VL", [chat("Hi"), chat(video())]))
    prompts = samples_of("Qwen3VL", [chat("Hi")[:1], chat("Hello")[:1]], labels=None)
    answers = [model.generate(**c(prompts), max_new_tokens=3)[:, -3:] for c in (plain, blank)]
    assert "pixel_values" in blank(prompts) and torch.equal(*answers)


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("axes", [3, 4])
def test_a_callers_own_positions(axes, padding_free):
    processor, config = processor_of("Qwen3VL"), prepared_model("Qwen3VL").config
    collate = safe.Collator(processor, config=config, padding_free=padding_free)
    samples = samples_of("Qwen3VL", [chat(image()), chat("Hi"), chat("No positions")])
    lengths = [sample["input_ids"].shape[1] for sample in samples]
    for sample, length in zip(samples[:2], lengths, strict=False):
        sample["position_ids"] = torch.randint(99, (axes, 1, length))
    positions = collate(samples)["position_ids"]
    if padding_free:
        assert positions[0, 0].tolist() == [n for length in lengths for n in range(length)]
        rows = positions[:, 0].split(lengths, dim=1)
    else:
        assert positions.shape == (axes, 3, max(lengths))
        rows = [positions[:, number, :length] for number, length in enumerate(lengths)]
    for sample, row in zip(samples[:2], rows, strict=False):
        assert torch.equal(row[-3:], sample["position_ids"][-3:, 0])
    assert (rows[2] == torch.arange(lengths[2])).all()


def received_by(model, batch):
    seen, layer = [], model.model.visual.patch_embed
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(**batch)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernels", [True, False])
def test_compact_pixels_expand_to_the_very_floats(dtype, kernels):
    processor = copy.deepcopy(processor_of("Qwen2_5_VL"))
    processor.video_processor.image_mean = [0.1, 0.2, 0.7]
    model = safe.accept_compact(new_model("Qwen2_5_VL").to(dtype), processor)
    messages, options = chat(image(), video(3), image(100, 32)), safe.Options(kernels=kernels)
    floats, compact = (
        safe.prepare_inputs(processor, messages, options=options, compact=c, **SMALL)
        for c in (False, True)
    )
    for key, share, seen in zip(
        ("pixel_values", "pixel_values_videos"), (8, 4), received_by(model, compact), strict=True
    ):
        assert compact[key].dtype == torch.uint8
        assert compact[key].nbytes * share == floats[key].nbytes
        assert type(seen) is torch.Tensor and torch.equal(seen, floats[key].to(dtype))


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen3VL"])
def test_generating_from_compact_pixels(family):
    model = pickle.loads(pickle.dumps(copy.deepcopy(prepared_model(family)))).eval()
    prompt = [chat(image(), video())[:1]]
    for beams in (1, 2) if family == "Qwen2VL" else (1,):
        floats, compact = (
            model.generate(
                **samples_of(family, prompt, labels=None, compact=c)[0].to("cpu"),
                max_new_tokens=2,
                num_beams=beams,
                output_logits=True,
                return_dict_in_generate=True,
            ).logits
            for c in (False, True)
        )
        assert all(map(torch.equal, floats, compact))


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"])
def test_an_unprepared_model_raises(family):
    model, collate = new_model(family), safe.Collator(processor_of(family))
    for (sample,) in (samples_of(family, [chat(p)], compact=True) for p in (image(), video())):
        stored = {key: value.tolist() for key, value in sample.items()}  # as in a table
        for batch in (sample, pickle.loads(pickle.dumps(collate([sample] * 2))), collate([stored])):
            with pytest.raises(safe.RequestError, match="accept_compact"):
                model(**batch)
        with pytest.raises(safe.RequestError, match="accept_compact"):
            model.generate(**sample, max_new_tokens=1)


@pytest.mark.parametrize("first", ["peft", "accept_compact"])
def test_compact_pixels_under_peft(first):
    peft = pytest.importorskip("peft")
    model, processor = new_model("Qwen3VL"), processor_of("Qwen3VL")
    lora = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    if first == "peft":
        model = safe.accept_compact(peft.get_peft_model(model, lora), processor)
    else:
        model = peft.get_peft_model(safe.accept_compact(model, processor), lora)
    batches = [samples_of("Qwen3VL", [chat(image(), video())], compact=c)[0] for c in (False, True)]
    assert torch.equal(*(outcome(model, batch) for batch in batches))
    assert torch.equal(*(model.generate(**batch, max_new_tokens=2) for batch in batches))


def test_a_flat_keyword_reaches_the_processor_of_images_and_of_videos():
    inputs = safe.prepare_inputs(
        processor_of("Qwen3VL"), chat(image(), video()), do_normalize=False
    )
    assert inputs["pixel_values"].min() >= 0 and inputs["pixel_values_videos"].min() >= 0


def test_what_compact_pixels_cannot_carry_is_refused():
    processor = processor_of("Qwen3VL")
    for keywords in ({"do_normalize": False}, {"return_tensors": "np"}):
        with pytest.raises(safe.RequestError, match="compact"):
            safe.prepare_inputs(processor, chat(image()), compact=True, **keywords)
    mixed = [samples_of("Qwen3VL", [chat(image())], compact=c)[0] for c in (False, True)]
    with pytest.raises(safe.RequestError, match="compact"):
        safe.Collator(processor)(mixed)
    with pytest.raises(safe.RequestError, match="patches"):
        safe.accept_compact(new_model("Qwen2VL"), processor)
    with pytest.raises(safe.RequestError, match="vision tower"):
        safe.accept_compact(torch.nn.Linear(1, 1), processor)


@pytest.mark.parametrize("compact", [False, True])
def test_a_worker_joins_pixels_in_shared_memory(compact):
    collate = safe.Collator(processor_of("Qwen3VL"))
    samples = samples_of("Qwen3VL", [chat(image()), chat(image(32))], compact=compact)

    def noting(samples):
        batch = collate(samples)
        return batch, batch["pixel_values"].is_shared()

    loader = DataLoader(
        samples, 2, collate_fn=noting, num_workers=1, multiprocessing_context="fork"
    )
    ((batch, was_shared),) = loader
    right = collate(samples)["pixel_values"]
    assert was_shared and type(batch["pixel_values"]) is type(right)
    assert torch.equal(batch["pixel_values"], right)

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
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 16}
# The budget is below a sample's length, so the indexer really chooses.
INDEXED = LINEAR | {
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
}
N_GRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2}
N_GRAMS |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 2}
FAMILIES = {
    "Qwen2VL": {},
    "Qwen2_5_VL": {},
    "Qwen3VL": {},
    "Qwen3VLMoe": EXPERTS,
    "Qwen3_5": LINEAR,
    "Qwen3_5Moe": LINEAR | SHARED_EXPERTS,
    "Qwen4": INDEXED,
    "Qwen4Moe": INDEXED | SHARED_EXPERTS,
    "Qwen4Exp": INDEXED | SHARED_EXPERTS | N_GRAMS,
}
PACKABLE = ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe"]
SMALL = {"min_pixels": 32 * 32, "max_pixels": 100 * 100}


@functools.cache
def processor_of(family):
    return tiny_qwen.make_processor(family if family in tiny_qwen.PATCH_SIZES else "Qwen3VL")


def new_model(family, attention="sdpa", **settings):
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    # With the usual small weights, attention is nearly even and a wrong position would not show.
    model = tiny_qwen.make_model(
        processor_of(family), family, initializer_range=0.2, **FAMILIES[family] | settings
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
@pytest.mark.parametrize("family", [*PACKABLE, "Qwen3_5"])
@settings(max_examples=8)
@given(
    chats=st.lists(CHATS, min_size=2, max_size=4),
    attention=st.sampled_from(["sdpa", "eager"]),
    multiple=st.sampled_from([None, 16]),
    side=st.sampled_from(["right", "left"]),
)
def test_every_batch_gives_the_padded_loss_and_gradients(family, chats, attention, multiple, side):
    model, processor = prepared_model(family, attention), padding_on(side, family)
    texts = [chat(each[1]["content"][0]["text"]) for each in chats]
    for conversations in (chats, texts):
        floats, compact = (samples_of(family, conversations, compact=c) for c in (False, True))
        right = outcome(model, safe.Collator(processor)(floats))
        assert torch.equal(outcome(model, safe.Collator(processor)(compact)), right)
        for padding_free in (False, True) if family in PACKABLE else (False,):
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


def padding_on(side, family):
    processor = copy.deepcopy(processor_of(family))
    processor.tokenizer.padding_side = side
    return processor


def outcome_of_each_alone(model, samples):
    counts = [int((sample["labels"] >= 0).sum()) for sample in samples]
    return sum(n * outcome(model, s) for n, s in zip(counts, samples, strict=True)) / sum(counts)


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in PACKABLE])
@pytest.mark.parametrize("side", ["right", "left"])
def test_linear_attention_trains_on_padded_batches_only(family, side):
    model, processor = prepared_model(family), padding_on(side, family)
    chats = [chat(image(), "What?"), chat("Hi", answer="Hello there."), chat(video(), image(32))]
    samples = samples_of(family, chats, compact=True)
    filled = safe.Collator(processor, blank_image=True, pad_to_multiple_of=16)
    for collate, some in ((safe.Collator(processor), samples), (filled, samples[:2])):
        assert_alike(outcome(model, collate(some)), outcome_of_each_alone(model, some))
    with pytest.raises(safe.RequestError, match="linear attention"):
        safe.Collator(processor, config=model.config, padding_free=True)


@pytest.fixture
def lone_rows_unmasked(monkeypatch):
    """Qwen3.5 as transformers 5.6 has it."""
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    masked = modeling.apply_mask_to_padding_states
    monkeypatch.setattr(
        modeling,
        "apply_mask_to_padding_states",
        lambda states, mask: masked(states, mask) if len(states) > 1 else states,
    )


@pytest.mark.usefixtures("lone_rows_unmasked")
@pytest.mark.parametrize(
    ("settings", "own_padding"),
    [
        ({"pad_to_multiple_of": 64}, {}),
        ({"blank_image": True}, {}),
        ({}, {"padding": "max_length", "max_length": 64, "padding_side": "left"}),
    ],
)
def test_a_lone_row_sees_no_filler(settings, own_padding):
    model = prepared_model("Qwen3_5")
    collate = safe.Collator(padding_on("left", "Qwen3_5"), **settings)
    (sample,) = samples_of("Qwen3_5", [chat("Hi")])
    batch = collate(samples_of("Qwen3_5", [chat("Hi")], **own_padding))
    assert batch["input_ids"].numel() > sample["input_ids"].numel()
    assert_alike(outcome(model, batch), outcome(model, sample))

    (prompt,) = samples_of("Qwen3_5", [chat("Hi")[:1]], labels=None)
    batch = collate(samples_of("Qwen3_5", [chat("Hi")[:1]], labels=None, **own_padding))
    torch.testing.assert_close(model(**batch).logits[:, -1], model(**prompt).logits[:, -1])


@pytest.mark.usefixtures("lone_rows_unmasked")
def test_a_blank_that_other_ranks_wait_for_is_not_left_out(monkeypatch):
    processor, config = padding_on("left", "Qwen3VL"), prepared_model("Qwen3VL").config
    prompts = samples_of("Qwen3VL", [chat("Hi")[:1]], labels=None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert "pixel_values" in safe.Collator(processor, config=config, blank_image=True)(prompts)
    with pytest.raises(safe.RequestError, match="lone prompt"):
        safe.Collator(processor, blank_image=True)(prompts)


@pytest.mark.parametrize("fillers", [{"blank_image": True}, {"pad_to_multiple_of": 256}])
def test_the_experts_auxiliary_loss_counts_no_filler(fillers):
    model = new_model("Qwen3VLMoe", num_experts=4)
    collator = functools.partial(safe.Collator, processor_of("Qwen3VLMoe"), config=model.config)
    samples = samples_of("Qwen3VLMoe", [chat("Hi"), chat(image())])
    made_earlier = collator(padding_free=True, **fillers)
    with pytest.raises(TypeError, match="output_router_logits"):
        model(**made_earlier(samples), output_router_logits=True)

    model.config.text_config.output_router_logits = True
    with pytest.raises(safe.RequestError, match="auxiliary loss"):
        collator(padding_free=True, **fillers)
    with pytest.raises(safe.RequestError, match="auxiliary loss"):
        made_earlier(samples)
    if torch.__version__ >= "2.6" and not transformers.__version__.startswith("4."):
        right, *others = (
            model(**collator(**settings)(samples), output_router_logits=True).aux_loss
            for settings in ({}, fillers, {"padding_free": True})
        )
        torch.testing.assert_close(others, [right, right])


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"])
@pytest.mark.parametrize("padding_free", [False, True])
def test_with_blanks_every_batch_runs_the_vision_tower_twice(family, padding_free):
    model, processor = prepared_model(family), processor_of(family)
    collate = safe.Collator(
        processor, config=model.config, padding_free=padding_free, blank_image=True
    )
    for parts in (["Hi"], [image(), image(32)], [video(6, 0.5)], [image(), video()]):
        samples = samples_of(family, [chat(*parts), chat("Hello")], compact=True)
        assert len(received_by(model, collate(samples))) == 2
        assert_alike(outcome(model, collate(samples)), outcome_of_each_alone(model, samples))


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
    configs = {"config=model.config": None, "only qwen2_5_vl": transformers.LlavaConfig()}
    if hasattr(transformers, "Qwen3_5Config"):
        configs["linear attention"] = transformers.Qwen3_5Config()
    for cause, config in configs.items():
        with pytest.raises(safe.RequestError, match=cause):
            safe.Collator(processor, config=config, padding_free=True)


def test_blanks_leave_a_prompt_last():
    model, processor = prepared_model("Qwen3VL"), padding_on("left", "Qwen3VL")
    plain, blank = safe.Collator(processor), safe.Collator(processor, blank_image=True)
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

"""One record's inputs, put together without the processor's call, are the processor's own."""

import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._models.model import holding_the_tokenizer
from tests.inputs.real_templates import make_processor, transformers
from tests.support.calls import forbid

BY_THE_PROCESSOR = safe.Options(kernels=False)


def record(*sizes):
    images = [Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB") for size in sizes]
    question = "".join(f"{n} é<image>" for n in range(len(images))) + "What do you see? " * 9
    return {"query": question, "response": "A set.", "images": images}


def assert_same(processor, given, **keywords):
    ours = safe.prepare_inputs(processor, given, **keywords)
    right = safe.prepare_inputs(processor, given, options=BY_THE_PROCESSOR, **keywords)
    assert type(ours) is type(right) and list(ours) == list(right)
    for key, value in right.items():
        assert type(ours[key]) is type(value)
        torch.testing.assert_close(ours[key], value, rtol=0, atol=0)


@pytest.mark.parametrize("version", ["2.5", "3", "3.5"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"labels": "assistant"},
        {"labels": "assistant", "max_tokens": 260, "compact": True},
        {"add_generation_prompt": True},
        {"do_normalize": False},
        {"return_tensors": "np"},
        {"padding": "max_length", "max_length": 900},
        {"return_attention_mask": False},
    ],
    ids=str,
)
def test_the_result_is_the_processors(version, keywords):
    processor = make_processor(version)
    if keywords.get("return_tensors") and transformers.__version__.startswith("4."):
        pytest.skip("its image processors give only torch tensors")
    for sizes in ([], [(300, 200)], [(64, 500), (400, 400), (90, 90)]):
        assert_same(processor, record(*sizes), **keywords)


def test_truncation_that_the_trial_is_too_short_to_meet_still_holds():
    assert_same(make_processor("3"), record(), truncation=True, max_length=40)


def test_the_processor_is_called_only_for_the_trial(monkeypatch):
    processor = make_processor("3")
    safe.prepare_inputs(processor, record())
    forbid(monkeypatch, type(processor), "_merge_kwargs")
    assert safe.prepare_inputs(processor, record((64, 64)))["image_grid_thw"].tolist() == [
        [1, 4, 4]
    ]


@pytest.mark.parametrize("edit", ["an end token", "no mask"])
def test_a_tokenizer_that_is_edited_later_is_followed(edit):
    from tokenizers.processors import TemplateProcessing

    processor = make_processor("3")
    safe.prepare_inputs(processor, record((64, 64)))
    tokenizer = processor.tokenizer
    if edit == "no mask":
        tokenizer.model_input_names = ["input_ids"]
    else:
        end = ("<|im_end|>", tokenizer.convert_tokens_to_ids("<|im_end|>"))
        ending = TemplateProcessing(single="$A <|im_end|>", special_tokens=[end])
        tokenizer.backend_tokenizer.post_processor = ending
    assert_same(processor, record((64, 64)))


def test_a_setting_that_changes_later_is_followed():
    processor = make_processor("3")
    safe.prepare_inputs(processor, record((64, 64)))
    processor.image_processor.image_mean = (0.1, 0.2, 0.3)
    assert_same(processor, record((64, 64)))


def test_a_subclass_is_called_for_each_record():
    processor = make_processor("3")

    class Counting(type(processor)):
        calls = 0

        def __call__(self, *arguments, **keywords):
            Counting.calls += 1
            return super().__call__(*arguments, **keywords)

    processor.__class__ = Counting
    for _ in range(3):
        safe.prepare_inputs(processor, record((64, 64)))
    assert Counting.calls == 3


def test_the_trial_keeps_other_threads_from_the_tokenizer(monkeypatch):
    """Its truncation would otherwise cut the text of a call that asked for none."""
    processor, were_held = make_processor("3"), []
    tokenize = type(processor.tokenizer).__call__

    def noting(*arguments, **keywords):
        were_held.append(holding_the_tokenizer()._is_owned())
        return tokenize(*arguments, **keywords)

    monkeypatch.setattr(type(processor.tokenizer), "__call__", noting)
    safe.prepare_inputs(processor, record(), truncation=True, max_length=40)
    assert len(were_held) > 1 and all(were_held)

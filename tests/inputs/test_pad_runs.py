"""Tokenizing a run of pad tokens as one gives what the tokenizer gives for the whole text."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_vl_safe._inputs.shortcuts import tokenize

pytest.importorskip("transformers")
from examples import tiny_qwen

PADS = IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
pieces = st.sampled_from(
    [IMAGE, VIDEO, IMAGE * 7, VIDEO * 30, " ", "\n", "é", "cat", "<|image_pad"]
)
texts = st.lists(st.lists(pieces, min_size=1, max_size=8).map("".join), min_size=1, max_size=3)
keywords = st.fixed_dictionaries(
    {},
    optional={
        "padding": st.sampled_from([True, False, "longest"]),
        "padding_side": st.sampled_from([None, "left", "right"]),
        "return_tensors": st.sampled_from([None, "pt", "np"]),
        "add_special_tokens": st.booleans(),
    },
)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_qwen.make_processor("Qwen3VL").tokenizer


def outcome(call):
    try:
        result = call()
    except ValueError as error:  # rows of several lengths make no tensor
        return str(error)
    return type(result), [
        (name, type(value), getattr(value, "dtype", None), [np.asarray(r).tolist() for r in value])
        for name, value in result.items()
    ]


def assert_as_the_tokenizer(tokenizer, batch, **kwargs):
    ours = outcome(lambda: tokenize(PADS, tokenizer, batch, **kwargs))
    assert ours == outcome(lambda: tokenizer(batch, **kwargs))


@settings(max_examples=300)
@given(texts, keywords)
def test_any_text_and_padding(tokenizer, batch, kwargs):
    assert_as_the_tokenizer(tokenizer, batch, **kwargs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"truncation": True, "max_length": 5},
        {"padding": "max_length", "max_length": 40},
        {"padding": True, "pad_to_multiple_of": 16},
        {"return_offsets_mapping": True},
        {"return_token_type_ids": True},
    ],
)
def test_keywords_that_need_the_whole_text(tokenizer, kwargs):
    assert_as_the_tokenizer(tokenizer, [f"a{IMAGE * 9}b"], **kwargs)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("padding_side", "left"),
        ("split_special_tokens", True),
        ("model_input_names", ["input_ids", "token_type_ids", "attention_mask"]),
    ],
)
def test_the_tokenizers_own_settings_hold(tokenizer, setting, value):
    changed = copy.deepcopy(tokenizer)
    setattr(changed, setting, value)
    assert_as_the_tokenizer(changed, [f"a{IMAGE * 9}b", "c"], padding=True)


def test_the_tokenizer_sees_one_token_of_each_run(tokenizer, monkeypatch):
    seen, call = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda *a, **k: seen.append(a[1]) or call(*a, **k)
    )
    tokenize(PADS, tokenizer, [f"a{IMAGE * 900}{VIDEO * 900}"], padding=True, return_tensors="pt")
    assert seen == [[f"a{IMAGE}{VIDEO}"]]

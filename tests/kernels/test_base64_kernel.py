"""Inline sources give the same bytes with the kernels as without."""

import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_vl_safe import Options
from qwen_vl_safe._sources.names import inline_bytes
from tests.kernels.pictures import kernels


@given(st.binary(max_size=300))
def test_whole_groups(data):
    assert kernels.decode_base64(base64.b64encode(3 * data).decode()) == 3 * data


@settings(max_examples=500)
@given(
    st.binary(max_size=30), st.integers(0, 40), st.integers(0, 40), st.text("=\n -_A", max_size=3)
)
def test_untidy_text(data, end, place, junk):
    text = base64.b64encode(data).decode()[:end]
    text = text[:place] + junk + text[place:]
    assert inline_bytes(text, Options(kernels=True)) == inline_bytes(text, Options(kernels=False))


def test_bad_arguments():
    assert kernels.decode_base64("AA\u00e9") is None
    for text in ("AAA", b"AAAA", "\ud800AAA"):
        with pytest.raises((TypeError, ValueError)):
            kernels.decode_base64(text)

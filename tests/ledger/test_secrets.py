"""What is shown of users' text and of other libraries' errors."""

import errno

import pytest
import torch

from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import (
    DecodeError,
    is_machine_fault,
    safe_line,
    summary_of,
    without_secrets,
)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("403 for url: https://u:SECRET@h.test/a?sig=SECRET", "403 for url: https://h.test/a"),
        ("no 'https://h.test/a?sig=SECRET', sorry", "no 'https://h.test/a', sorry"),
        ('no "https://h.test/a b?x=a SECRET" here', 'no "https://h.test/a b" here'),
        ("(https://h.test/a#SECRET)", "(https://h.test/a)"),
        ("exceeded with url: /a?token=SECRET (Caused by", "exceeded with url: /a (Caused by"),
        ("exceeded with url: /a?SECRET", "exceeded with url: /a"),
        ("control characters. '/a b?token=SECRET'", "control characters. '/a b?...'"),
        ("https://h.test/a?name=a b&token=SECRET", "https://h.test/a b&..."),
        ("https:/u:SECRET@h.test/a?SECRET", "https:/h.test/a"),
        ("zip://a::s3://key:SE/C@RET@bucket/b.zip", None),
        ("s3://key:SE/C@RET@bucket/b.zip", "s3://bucket/b.zip"),
        ("nonnumeric port: 'SECRET@h.test'", "nonnumeric port: '...'"),
        ("in header value: 'Bearer SECRET'", "in header value: 'Bearer ...'"),
    ],
)
def test_secrets_go(text, shown):
    cleaned = without_secrets(text)
    assert "SE" not in cleaned and "RET" not in cleaned
    assert cleaned == (shown or cleaned) == without_secrets(cleaned)


@pytest.mark.parametrize(
    "text",
    ["/data/what?.jpg", "C:/me@work/#1.png", "Why? Q&A", "http://[::1]:80/a@2x.jpg", "日本語.mp4"],
)
def test_other_text_stays(text):
    assert safe_line(text) == describe(text) == text


@pytest.mark.parametrize(
    "unit", ["://a:", "://", "'a://", "'a://?", "?a", "&", "url: /", "://a:1", "://@", "http:/a:"]
)
@pytest.mark.timeout(60)  # a quadratic pattern would take hours
def test_long_repetitive_text(unit):
    text = unit * (1_000_000 // len(unit))
    assert "SECRET" not in without_secrets(f"{text} https://u:SECRET@h.test/?a=SECRET")
    assert len(describe(text)) <= 400


@pytest.mark.parametrize("wrapped", ['"{}"', "'{}'", " {}", "<{}>", "{}\nSECRET"])
def test_a_source_that_is_almost_a_url(wrapped):
    shown = describe(wrapped.format("https://u:SECRET@h.test/a.jpg?sig=SECRET"))
    assert "SECRET" not in shown and "h.test/a.jpg" in shown


def test_text_cannot_forge_or_colour_a_line():
    assert safe_line("a\nb\r\x1b[31m\u202e\udc80") == r"a\nb\r\x1b[31m\u202e\udc80"
    assert summary_of(ValueError("\x1b[2Jgone\nmore")) == r"ValueError: \x1b[2Jgone"


def test_machine_faults_are_seen_through_other_libraries_errors():
    full, wrapped, ours = OSError(errno.EMFILE, "open"), ConnectionError(), DecodeError("bad")
    wrapped.__context__ = ours.__cause__ = full
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    assert all(map(is_machine_fault, [full, wrapped, AssertionError(full), too_large.value]))
    assert not any(map(is_machine_fault, [ours, OSError(errno.EIO, "read"), RuntimeError()]))

"""Any input ends in a result or a typed error, in bounded time and memory."""

import errno
import io
import os
import signal
import threading
from contextlib import contextmanager, suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qwen_vl_safe as safe
from qwen_vl_safe._loader.handlers import items_in
from qwen_vl_safe._request.requests import parse
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import without_secrets
from tests.support.calls import chat, image, python, video

UNDER_A_CAP = """
import base64, resource, sys, psutil, torch, qwen_vl_safe as s
s.fetch_image({"image": sys.argv[1]})
cap = psutil.Process().memory_info().data + (1 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
small = s.Options(max_download_bytes=10**7)
for kind, source, keys, options in [
    ("image", sys.argv[1], {"min_pixels": 2e9}, None),
    ("video", [sys.argv[1]] * 2, {"min_pixels": 3e8}, None),
    ("image", "data:image/png," + "%00%41" * 5_000_000, {}, None),
    ("video", "data:video/mp4," + "%ff" * 10_000_000, {}, small),
    ("image", "A" * 200_000_000, {}, small),
    ("image", "data:image/png;base64," + "A" * 20_000_000, {}, small),
    ("image", sys.argv[2], {}, None),
    ("image", sys.argv[3], {}, None),
]:
    try:
        s.process_vision_info([{"content": [{kind: source, **keys}]}], options=options)
    except s.MediaError as error:
        print(type(error).__name__)
"""


def test_huge_inputs_under_a_memory_cap(images, tmp_path):
    for name in ("baseline.jpg", "plain.webp"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.write(images.bytes(name)[:700])
            sparse.truncate(6 << 30)
    done = python("-c", UNDER_A_CAP, images("plain.png"), *sorted(tmp_path.iterdir()))
    expected = ["LimitError"] * 2 + ["DecodeError"] + ["LimitError"] * 5
    assert done.stdout.split() == expected, done.stderr[-2000:]


def test_percent_encoded_data(images):
    data = images.bytes("plain.png")
    for spelling in ("%{:02X}", "%{:02x}"):
        text = "".join(chr(b) if b in b"=abc_" else spelling.format(b) for b in data)
        assert image(f"data:image/png,{text}")[0].tobytes() == image(data)[0].tobytes()


@pytest.mark.parametrize("name", ["baseline.jpg", "plain.png", "plain.webp"])
def test_the_deadline_covers_images(images, name):
    class Slow(io.BytesIO):
        def read(self, size=-1):
            threading.Event().wait(0.01)
            return super().read(min(size, 100))

    for source, seconds in ((images(name), 1e-4), (Slow(images.bytes(name)), 0.2)):
        with pytest.raises(safe.MediaTimeoutError):
            image(source, {"timeout_s": seconds})


@contextmanager
def a_second_of_cpu():
    def give_up(*_):
        pytest.fail("it did not end")

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def nested(key, depth, inner):
    for _ in range(depth):
        inner = {key: inner}
    return inner


PIECES = [
    *("://", "a:", "@", "?", "#", "::", "http://", "s3", "data:", "image/png", ";base64,", ","),
    *("%", "%03d", ".png", "file:", "\\", "\0", "\xa0", " ", "'", "=", "A" * 30, "\ud800", "\n"),
]
KEYS = [
    *("type", "image", "video", "image_url", "video_url", "image_pil", "url", "path", "bytes"),
    *("content", "text", "fps", "nframes", "min_pixels", "resized_height", "resized_width"),
]
texts = st.builds(
    lambda start, middle, times, end: "".join(start + middle * times + end),
    *(st.lists(st.sampled_from(PIECES), max_size=3),) * 2,
    st.sampled_from([1, 3, 20_000]),
    st.lists(st.sampled_from(PIECES), max_size=2),
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.binary(max_size=9),
    texts,
    st.sampled_from(KEYS),
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
        | st.builds(nested, st.sampled_from(KEYS), st.sampled_from([1, 40]), inner)
    ),
    max_leaves=8,
)
NOWHERE = safe.Options(allowed_hosts=(), allowed_folders=(), backends="pyav", threads=1)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=4) | values)
@example({"image": "A" * 40 + "\xa0"})
@example({"video": "x" + "://a:" * 20_000})
def test_any_part_is_parsed_or_refused(part):
    with a_second_of_cpu(), suppress(safe.MediaError):
        for item in items_in(chat(part)):
            assert len(item.source) < 1000
            parse(item.part, item.kind)


@settings(max_examples=150)
@given(texts)
def test_any_source_is_hidden_and_opened_or_refused(text):
    text = text[:100_000]
    with a_second_of_cpu():
        assert describe(text).isprintable()
        assert "hunter2" not in without_secrets(f"{text} https://me:hunter2@a.test/b?key=hunter2")
    for kind in ("image", "video"):
        # Nothing is allowed, so no name is looked up and no file is opened.
        with a_second_of_cpu(), pytest.raises((safe.MediaError, safe.BackendUnavailableError)):
            safe.process_vision_info(chat({kind: text}), options=NOWHERE)


@pytest.mark.parametrize("key", ["url", "image", "content"])
def test_nesting_without_end(key):
    loop = {}
    loop[key] = loop
    for source in (nested(key, 50_000, "a.jpg"), loop):
        with pytest.raises(safe.InvalidElementError):
            safe.process_vision_info(chat({"image": source}))


@pytest.mark.parametrize(
    "number", [errno.EMFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EROFS]
)
def test_a_fault_of_the_machine_is_never_a_placeholder(monkeypatch, images, videos, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    class Failing(io.BytesIO):
        read = fail

    monkeypatch.setattr(os, "pread", fail)
    options = {"on_unreadable": "placeholder"}
    for load, source in [
        (image, images("baseline.jpg")),
        (image, Failing()),
        (video, videos("plain.mp4")),
        (video, [images("baseline.jpg")] * 2),
    ]:
        with pytest.raises(OSError) as raised:
            load(source, options)
        assert raised.value.errno == number and not isinstance(raised.value, safe.VisionError)


def test_one_slow_file_object_holds_up_no_other(jpeg):
    reading, other_done = threading.Event(), threading.Event()

    class Waiting(io.BytesIO):
        def read(self, size=-1):
            reading.set()
            other_done.wait(60)
            return super().read(size)

    (slow := threading.Thread(target=image, args=(Waiting(jpeg()),))).start()
    reading.wait(60)
    image(io.BytesIO(jpeg()), {"timeout_s": 20})
    assert slow.is_alive()
    other_done.set()
    slow.join()

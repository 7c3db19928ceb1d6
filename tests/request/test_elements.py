"""Conversations and content parts."""

import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen_vl_safe as safe
from tests.support.calls import chat, video


def test_arrow_rows_and_numbers_as_text(videos):
    blank = dict.fromkeys(("type", "text", "image", "video", "fps", "nframes", "max_pixels"))
    content = [
        {**blank, "type": "text", "text": "hi"},
        {**blank, "type": "video", "video": videos("plain.mp4"), "nframes": "6"},
    ]
    images, clips = safe.process_vision_info(
        np.array([{"role": "user", "content": np.array(content)}])
    )
    assert images is None and len(clips[0]) == 6


def test_other_spellings_of_a_part(videos, images):
    still, clip = images("plain.png"), videos("frames_2.mp4")
    parts = [
        {"type": "image_url", "image_url": {"url": still}},
        {"image_url": still},
        {"type": "image", "path": still},
        {"type": "image", "bytes": images.bytes("plain.png"), "path": None},
        {"type": "video_url", "video_url": {"url": clip}},
        {"type": "video", "path": clip},
        {"type": "video", "url": f"file://{clip}", "unknown": object()},
    ]
    loaded_images, loaded_clips = safe.process_vision_info(chat(*parts, "an image of a video"))
    assert len({each.tobytes() for each in loaded_images}) == 1 and len(loaded_images) == 4
    assert len(loaded_clips) == 3 and all(
        torch.equal(each, loaded_clips[0]) for each in loaded_clips
    )


@pytest.mark.parametrize(
    "conversations", [[], [[]], [{"role": "user"}], [{"content": "text"}], [{"content": None}]]
)
def test_nothing_to_load(conversations):
    assert safe.process_vision_info(conversations) == (None, None)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"fps": 2, "nframes": 4}, "either fps or nframes"),
        ({"nframes": 1}, "needs 2 or more"),
        ({"fps": "fast"}, "fps must be a number"),
        ({"fps": float("nan")}, "fps must be a number"),
        ({"max_pixels": 0}, "max_pixels must be a number above 0"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "above max_pixels"),
    ],
)
def test_impossible_requests(videos, keys, text):
    with pytest.raises(safe.InvalidElementError, match=text):
        video(videos("plain.mp4"), **keys)


def test_errors_name_the_place():
    with pytest.raises(
        safe.InvalidElementError, match="conversation 1, message 0, part 0.*no image"
    ):
        safe.process_vision_info([chat(), chat({"type": "image", "image": None})])


@pytest.mark.parametrize(
    "call",
    [
        lambda: safe.process_vision_info("hello"),
        lambda: safe.fetch_image("a.jpg"),
        lambda: safe.fetch_image({"image": "a.jpg"}, 0),
        lambda: safe.fetch_image({"image": "a.jpg"}, options={"threads": 1}),
        lambda: safe.smart_resize(10, 10, 28, 500, 100),
        lambda: safe.process_vision_info(chat(), options=safe.Options(on_unreadable="drop")),
    ],
)
def test_wrong_arguments(call):
    with pytest.raises(safe.RequestError):
        call()


@pytest.mark.parametrize("name", ["plain.mp4", "resolution_change.mkv"])
def test_default_minimum_gives_way_to_max_pixels(videos, name):
    frames = safe.fetch_video({"video": videos(name), "max_pixels": 224 * 224, "nframes": 2})
    assert 0.7 * 224 * 224 < frames.shape[2] * frames.shape[3] <= 224 * 224


def test_a_budget_of_nothing_gives_one_patch(videos):
    assert video(videos("frames_2.mp4"), min_pixels=0, total_pixels=0).frames.shape[2:] == (28, 28)


def test_thin_image_keeps_a_patch():
    assert safe.smart_resize(10, 1900, 28, max_pixels=28 * 28 * 8)[0] == 28
    with pytest.raises(safe.LimitError, match="aspect ratio"):
        safe.fetch_image({"image": np.zeros((5, 2000), np.uint8)})


def test_overrun_of_total_pixels_warns_once(videos, caplog):
    with caplog.at_level(logging.WARNING, "qwen_vl_safe"):
        safe.fetch_video({"video": videos("plain.mp4")})
        assert not caplog.records
        frames = safe.fetch_video({"video": videos("plain.mp4"), "total_pixels": 1000})
    assert frames.shape[2:] == (280, 392)
    assert ["total_pixels" in record.getMessage() for record in caplog.records] == [True]


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("ab/\\\0%. 1", max_size=6)
    | st.binary(max_size=6)
)
junk = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["url", "path", "bytes", "x"]), inner)
    ),
    max_leaves=4,
)
KEYS = "type min_pixels max_pixels total_pixels resized_height resized_width fps nframes"
KEYS += " min_frames max_frames video_start video_end sample_fps raw_fps"


@pytest.mark.slow
@settings(max_examples=1200)
@given(st.data())
def test_any_part_ends_in_a_result_or_a_typed_error(videos, images, data):
    sources = st.sampled_from(
        [videos("frames_3.mp4"), images("baseline.jpg"), [images("plain.png")]]
    )
    part = data.draw(
        st.dictionaries(st.sampled_from(KEYS.split()), junk | st.floats(0, 300), max_size=3)
    )
    part[data.draw(st.sampled_from(["image", "video", "video_url", "path"]))] = data.draw(
        sources | junk
    )
    options = safe.Options(backends="pyav", max_output_bytes=20_000_000)
    try:
        loaded = safe.load_vision(chat(part), image_patch_size=14, options=options)
    except safe.MediaError as error:
        assert "part 0" in str(error)
    else:
        assert len(loaded.images) + len(loaded.videos) == len(safe.extract_vision_info(chat(part)))
        assert all(np.isfinite(each["fps"]) for each in loaded.video_metadata)

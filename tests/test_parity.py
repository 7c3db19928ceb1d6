"""The same bits as the installed qwen_vl_utils, wherever it is right."""

import base64
import importlib.metadata
import inspect
import io

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size
from tests.support.calls import chat
from tests.support.libraries import torchcodec_works

CLIPS = (
    *("plain.mp4", "no_bframes.mp4", "b_pyramid.mp4", "single_keyframe.mp4", "bt709_limited.mp4"),
    *("bt601_full.mp4", "width_not_multiple_of_8.mp4", "rotate_90.mp4", "frames_3.mp4"),
)
patch_sizes = st.sampled_from([14, 16])
sides = st.integers(20, 260)
sizing = st.one_of(
    st.fixed_dictionaries(
        {},
        optional={
            "min_pixels": st.integers(3136, 40_000),
            "max_pixels": st.integers(40_000, 200_000),
        },
    ),
    st.fixed_dictionaries({"resized_height": sides, "resized_width": sides}),
)
timing = st.one_of(
    st.fixed_dictionaries({"nframes": st.integers(2, 11)}),
    st.fixed_dictionaries(
        {},
        optional={
            "fps": st.floats(0.2, 3),
            "min_frames": st.integers(1, 9),
            "max_frames": st.integers(2, 12),
        },
    ),
)
ranges = st.fixed_dictionaries(
    {},
    optional={
        "video_start": st.sampled_from([-1, 0, 0.28, 0.56, 1.12]) | st.floats(0, 2.5),
        "video_end": st.sampled_from([4.6, 6, 99]) | st.floats(3, 7),
        "total_pixels": st.integers(100_000, 3_000_000),
    },
)


def picture(seed, width, height, mode="RGB"):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(noise).convert(mode)


def data_url(image, format):
    image.save(buffer := io.BytesIO(), format)
    return f"data:image/{format};base64," + base64.b64encode(buffer.getvalue()).decode()


def assert_same_video(upstream, element, patch_size, rates=True):
    try:
        (theirs, their_data), their_fps = upstream.fetch_video(
            dict(element), patch_size, True, True
        )
    except (AssertionError, AttributeError, ValueError):  # a case that is corrected here
        assume(False)
    (ours, our_data), our_fps = safe.fetch_video(element, patch_size, True, True)
    assert ours.dtype == torch.float32 and ours.is_contiguous()
    assert torch.equal(ours, theirs)
    assert our_data.keys() == their_data.keys()
    assert type(our_data["frames_indices"]) is list
    for key in ("frames_indices", "total_num_frames", *["fps"] * rates):
        assert our_data[key] == their_data[key]
    assert our_fps == their_fps or not rates


@pytest.mark.slow
@settings(max_examples=120)
@given(st.sampled_from(CLIPS), sizing, timing, ranges, patch_sizes)
def test_clips(upstream, videos, name, sizing, timing, ranges, patch_size):
    if name.startswith("rotate"):  # older torchcodec does not turn it
        assume(upstream.fetch_video({"video": videos(name), "nframes": 2}).shape[2:] == (280, 392))
    element = {"video": videos(name), **sizing, **timing, **ranges}
    assert_same_video(upstream, element, patch_size, rates=torchcodec_works())


@pytest.mark.parametrize("fps", [24, 30])
@pytest.mark.parametrize(
    "keys", [{}, {"max_pixels": 160_000}, {"resized_height": 360, "resized_width": 320}]
)
def test_textured_clip_scaled_down(upstream, tmp_path, fps, keys):
    synthetic.encode(path := tmp_path / "clip.mp4", synthetic.footage(Size(720, 1280), 6), fps)
    theirs = upstream.fetch_video({"video": str(path), **keys}, 16)
    assert torch.equal(safe.fetch_video({"video": path, **keys}, 16), theirs)


@settings(max_examples=60)
@given(
    st.integers(1, 11),
    sides,
    sides,
    sizing,
    timing,
    st.sampled_from(["JPEG", "PNG", None]),
    patch_sizes,
    st.sampled_from([{}, {"sample_fps": 0.5}, {"sample_fps": 3, "raw_fps": 3}]),
)
def test_frame_lists(upstream, count, width, height, sizing, timing, format, patch_size, rates):
    frames = [picture(seed, width, height) for seed in range(count)]
    frames = [data_url(frame, format) for frame in frames] if format else frames
    assert_same_video(upstream, {"video": frames, **sizing, **timing, **rates}, patch_size)


@settings(max_examples=150)
@given(
    sides,
    sides,
    st.sampled_from(
        [
            ("RGB", "JPEG"),
            ("L", "JPEG"),
            ("CMYK", "JPEG"),
            ("RGBA", "PNG"),
            ("RGB", "WEBP"),
            ("1", "PNG"),
            ("RGB", "BMP"),
        ]
    ),
    sizing,
    patch_sizes,
)
def test_images(upstream, width, height, form, sizing, patch_size):
    element = {"image": data_url(picture(width, width, height, form[0]), form[1]), **sizing}
    ours, theirs = safe.fetch_image(element, patch_size), upstream.fetch_image(element, patch_size)
    assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())


@settings(max_examples=500)
@given(st.integers(4, 200_000), st.floats(5, 120), timing, ranges)
def test_counts_and_ranges(upstream, total, fps, timing, ranges):
    element = {**timing, **ranges}
    try:
        span = upstream.calculate_video_frame_range(element, total, fps)
        count = upstream.smart_nframes(element, span[2], fps)
    except ValueError:
        assume(False)
    assert vision_process.calculate_video_frame_range(element, total, fps) == span
    assert vision_process.smart_nframes(element, span[2], fps) == count


@settings(max_examples=500)
@given(
    st.integers(50, 9000),
    st.integers(50, 9000),
    st.sampled_from([28, 32, 56]),
    st.none() | st.integers(1, 10**6),
    st.none() | st.integers(10**6, 10**7),
)
def test_smart_resize(upstream, height, width, factor, least, most):
    arguments = (height, width, factor, least, most)
    assert safe.smart_resize(*arguments) == upstream.smart_resize(*arguments)


@pytest.mark.parametrize("with_kwargs", [False, True])
@pytest.mark.parametrize("with_metadata", [False, True])
def test_return_shapes(upstream, images, with_kwargs, with_metadata):
    frames = [images("baseline.jpg")] * 3
    batch = [chat({"image": images("plain.png")}, {"type": "video", "video": frames}), chat()]
    for conversations in (batch, batch[0], batch[1]):
        ours = safe.process_vision_info(conversations, with_kwargs, with_metadata)
        theirs = upstream.process_vision_info(conversations, with_kwargs, with_metadata)
        assert repr(ours[1:]) == repr(theirs[1:]) and len(ours) == len(theirs)
        assert (ours[0] and [i.tobytes() for i in ours[0]]) == (
            theirs[0] and [i.tobytes() for i in theirs[0]]
        )
        assert safe.extract_vision_info(conversations) == upstream.extract_vision_info(
            conversations
        )


def test_every_upstream_name_is_here(upstream):
    for name, value in vars(upstream).items():
        if name.isupper() and name not in ("VIDEO_READER_BACKENDS", "FORCE_QWENVL_VIDEO_READER"):
            assert getattr(vision_process, name) == value
        elif callable(value) and getattr(value, "__module__", "") == upstream.__name__:
            theirs = list(inspect.signature(value).parameters)
            assert (
                list(inspect.signature(getattr(vision_process, name)).parameters)[: len(theirs)]
                == theirs
            )


def test_public_files(upstream, public_media):
    if not torchcodec_works():
        pytest.skip("only torchcodec is the reference for odd sizes and rates")
    names = ("tc_nasa_13013.mp4", "tc_av1_video.mkv", "tc_bt709_full_range.mp4", "mb_sar_2x1.mp4")
    odd = [path.name for path in (public_media / "videos").glob("*odd*")]
    for name in (
        *names,
        *odd,
        "ax_sample.flv",
        "mp_transparent.webm",
        "ax_edit_list_positive_shift.mp4",
    ):
        element = {"video": str(public_media / "videos" / name), "nframes": 4}
        options = safe.Options(appearance="stored" if "transparent" in name else None)
        (ours, data), fps = safe.fetch_video(element, 14, True, True, options=options)
        (theirs, their_data), their_fps = upstream.fetch_video(element, 14, True, True)
        assert torch.equal(ours, theirs), name
        # Before 1.0, torchcodec rounds the rate to six decimals.
        slack = 1e-6 if importlib.metadata.version("torchcodec").startswith("0.") else 0
        assert (data["fps"], fps) == pytest.approx((their_data["fps"], their_fps), 0, slack), name

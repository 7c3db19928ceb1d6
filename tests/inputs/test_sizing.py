"""Whose limits hold: the part's, the call's, the processor's or upstream's."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks.media import release_of
from tests.inputs.real_templates import (
    by_transformers,
    make_processor,
    shared_processor,
    transformers,
    turn,
)
from tests.support.libraries import torchcodec_works

pytestmark = pytest.mark.filterwarnings("ignore:.*torchcodec")
CAP = 1280 * 28 * 28


def image(width, height, **keys):
    return {"type": "image", "image": Image.new("RGB", (width, height)), **keys}


def video(source, **keys):
    return {"type": "video", "video": source, **keys}


def grids(processor, *parts, **keywords):
    """Each item's grid, images first, after checking that the count agrees."""
    messages = [turn("user", *parts)]
    inputs = safe.prepare_inputs(processor, messages, **keywords)
    found = [*inputs.get("image_grid_thw", []), *inputs.get("video_grid_thw", [])]
    counts = safe.count_vision_tokens(messages, processor=processor, **keywords)
    assert counts == [int(grid.prod()) // 4 for grid in found]
    return [grid.tolist() for grid in found]


def tokens(processor, part, **keywords):
    return math.prod(grids(processor, part, **keywords)[0]) // 4


def test_the_processors_cap_holds_unless_more_is_asked_for(caplog):
    processor, large = make_processor("2.5", (56 * 56, CAP)), image(2000, 1500)
    assert tokens(processor, large) == tokens(processor, {**large, "min_pixels": 5000}) == 1230
    assert tokens(processor, {**large, "max_pixels": 4 * CAP}) == 3834
    assert tokens(processor, large, max_pixels=4 * CAP) == 3834
    assert tokens(processor, {**large, "resized_height": 1400, "resized_width": 1400}) == 2500
    assert tokens(processor, {**large, "min_pixels": 2 * CAP}) > 2000
    assert not caplog.text


def test_a_cap_given_to_from_pretrained(tmp_path):
    make_processor("2.5").save_pretrained(tmp_path)
    processor = transformers.Qwen2_5_VLProcessor.from_pretrained(tmp_path, max_pixels=CAP)
    assert tokens(processor, image(2000, 1500)) == 1230
    assert tokens(processor, image(2000, 1500), sizing="processor") == 1230


@settings(max_examples=60)
@given(st.integers(5, 900), st.integers(5, 900), st.sampled_from([1, 3, 5, 40]))
def test_no_shape_passes_the_cap_and_a_size_under_it_is_upstreams(width, height, cap):
    processor, part = shared_processor("3", (1024, cap * 1024)), image(width, height)
    (upstreams,) = safe.count_vision_tokens([turn("user", part)], image_patch_size=16)
    count = tokens(processor, part)
    assert count == upstreams if upstreams <= cap else count <= cap


def test_other_sizes_stay_upstreams_with_one_warning(short_clips, caplog):
    processor = make_processor("3", (65536, 70_000))
    parts = [image(64, 64), video(short_clips[0]), video([Image.new("RGB", (640, 360))] * 2)]
    counts = [math.prod(grid) // 4 for grid in grids(processor, *parts)]
    assert counts == safe.count_vision_tokens([turn("user", *parts)], image_patch_size=16)
    grids(processor, *parts)
    assert caplog.text.count('pass sizing="processor"') == 1


@pytest.mark.parametrize("sizing", ["upstream", "processor"])
@pytest.mark.parametrize("version", ["2.5", "3"])
@pytest.mark.parametrize(
    ("own", "call", "together"),
    [
        ({}, {"max_pixels": 9000, "fps": 3}, {"max_pixels": 9000, "fps": 3}),
        ({"max_pixels": 5000}, {"max_pixels": 9000}, {"max_pixels": 5000}),
        ({"max_pixels": None}, {"max_pixels": 9000}, {"max_pixels": 9000}),
        ({"nframes": 6}, {"fps": 1}, {"nframes": 6}),
        ({"fps": 3}, {"num_frames": 2}, {"fps": 3}),
        ({"max_frames": 4}, {"nframes": 8}, {"nframes": 4}),
        ({"max_pixels": 5000}, {"min_pixels": 9000}, {"min_pixels": 5000, "max_pixels": 5000}),
        ({"min_pixels": 9000}, {"max_pixels": 5000}, {"min_pixels": 9000, "max_pixels": 9000}),
        ({"max_pixels": 5000}, {"resized_height": 300, "resized_width": 300}, {"max_pixels": 5000}),
    ],
    ids=str,
)
def test_the_calls_keywords_are_defaults(short_clips, sizing, version, own, call, together):
    def of(keys, **keywords):
        parts = image(300, 200, **keys), video(short_clips[2], **keys)
        return grids(shared_processor(version), *parts, sizing=sizing, **keywords)

    assert of(own, **call) == of(together)


def test_defaults_for_one_kind(short_clips):
    processor, parts = shared_processor("2.5"), (image(300, 200), video(short_clips[2]))
    small = {"size": {"shortest_edge": 784, "longest_edge": 5000}}
    usual, both = grids(processor, *parts), grids(processor, *parts, **small)
    assert usual[0] != both[0] and usual[1] != both[1]
    assert grids(processor, *parts, images_kwargs=small) == [both[0], usual[1]]
    assert grids(processor, *parts, videos_kwargs=small) == [usual[0], both[1]]


@pytest.mark.parametrize(
    ("version", "settings", "call"),
    [
        ("2.5", {}, {"fps": 2}),
        ("2.5", {}, {"num_frames": 5}),
        ("2.5", {"do_sample_frames": True, "fps": 3, "max_frames": 6}, {}),
        ("2.5", {"cap_pixels_per_frame": True, "max_video_tokens": 60}, {}),
        ("3", {}, {"fps": 3}),
        ("3", {"max_video_tokens": 9}, {"cap_pixels_per_frame": True}),
        ("3", {"min_frames": 2, "max_frames": 5}, {}),
        ("3", {"do_sample_frames": False}, {}),
        ("3", {"cap_pixels_per_frame": True, "max_video_tokens": 9}, {}),
        ("3", {}, {"size": {"shortest_edge": 300_000, "longest_edge": 900_000}}),
    ],
    ids=str,
)
def test_videos_as_the_processor_has_them(short_clips, version, settings, call):
    if "cap_pixels_per_frame" in settings | call and transformers.__version__.startswith("4."):
        pytest.skip("this transformers has no such setting")
    if not torchcodec_works() and release_of("torchvision") >= (0, 26):
        pytest.skip("transformers has no decoder")
    processor = make_processor(version, **settings)
    messages = [turn("user", *map(video, short_clips))]
    ours = safe.prepare_inputs(processor, messages, sizing="processor", **call)
    theirs = by_transformers(processor, messages, **call)
    assert ours["video_grid_thw"].tolist() == theirs["video_grid_thw"].tolist()
    assert ours["input_ids"].tolist() == theirs["input_ids"].tolist()
    # The clips brighten by 10 levels a frame, which is more than 0.07 once normalised.
    assert (ours["pixel_values_videos"] - theirs["pixel_values_videos"]).abs().max() < 0.05


@pytest.mark.parametrize("version", ["2.5", "3"])
@pytest.mark.parametrize("length", [2, 3, 5, 8])
def test_a_frame_list_is_sized_once_and_not_thinned(version, length):
    processor, frames = shared_processor(version), [Image.new("RGB", (500, 333))] * length
    theirs = processor.video_processor(videos=[frames], do_sample_frames=False)
    assert grids(processor, video(frames), sizing="processor") == theirs["video_grid_thw"].tolist()


def test_a_parts_keys_outrank_a_processor_that_decides(short_clips):
    def grid(**keys):
        return grids(shared_processor("3"), video(short_clips[2], **keys), sizing="processor")[0]

    assert grid() == [4, 8, 8]
    assert grid(max_pixels=200 * 200) == [4, 12, 12]
    assert grid(total_pixels=4 * 64 * 64) == [4, 4, 4]
    assert grid(resized_height=64, resized_width=128, video_start=2) == [2, 4, 8]
    with pytest.raises(safe.InvalidElementError, match="processor refuses.*aspect ratio"):
        grids(shared_processor("3"), image(900, 2), sizing="processor")


@pytest.mark.parametrize(
    "keywords",
    [{}, {"image_patch_size": 16, "sizing": "processor"}, {"image_patch_size": 16, "x": 1}],
)
def test_counting_refuses_wrong_arguments(keywords):
    with pytest.raises(safe.RequestError):
        safe.count_vision_tokens([], **keywords)
    with pytest.raises(safe.RequestError, match="the processor's is 16"):
        safe.count_vision_tokens([], image_patch_size=14, processor=shared_processor("3"))


def test_lengths_where_the_processor_keeps_a_videos_markers(short_clips, monkeypatch):
    """As transformers 5.19 does."""
    processor = make_processor("3")
    if "get_text_with_replacements" in vars(type(processor)):
        monkeypatch.delattr(type(processor), "get_text_with_replacements")
    record = {"query": "What?", "response": "A clip.", "videos": [str(short_clips[2])]}
    dataset = safe.ChatDataset([record], processor)
    assert dataset.lengths == [dataset[0]["input_ids"].numel()]

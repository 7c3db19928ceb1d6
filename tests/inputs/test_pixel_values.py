"""The one pass gives what the real processors give, or leaves the work to them."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from qwen_vl_safe._inputs.pixel_values import preprocess
from qwen_vl_safe._inputs.shortcuts import with_shortcuts
from tests.kernels.pictures import content

transformers = pytest.importorskip("transformers")
patch_kernel = pytest.importorskip("qwen_vl_safe._kernels.patches", exc_type=ImportError)
from examples import tiny_qwen  # noqa: E402

make_processor = functools.cache(tiny_qwen.make_processor)
extents = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))


def image(height=64, width=96):
    return Image.fromarray(content("noise", height, width))


def video(frames, height, width):
    pixels = content("noise", frames * height, width).reshape(frames, height, width, 3)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def metadata(frames):
    return {"fps": 4.0, "frames_indices": list(range(0, 2 * frames, 2)), "total_num_frames": 20}


def assert_same(ours, right):
    assert type(ours) is type(right) and list(ours) == list(right)
    for name, value in right.items():
        assert type(ours[name]) is type(value), name
        assert getattr(ours[name], "dtype", None) == getattr(value, "dtype", None), name
        assert np.array_equal(ours[name], value), name


def used_the_kernel(call):
    """The result of a second call, after any self-test, and how often that ran the kernel."""
    call()
    calls, patches = [], patch_kernel.patches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patch_kernel, "patches", lambda *a: calls.append(a) or patches(*a))
        return call(), len(calls)


@pytest.mark.parametrize("family", tiny_qwen.PATCH_SIZES)
@settings(max_examples=15)
@given(st.lists(extents, min_size=1, max_size=3), st.lists(extents, min_size=1, max_size=2))
def test_whole_processors(family, image_extents, video_extents):
    processor, block = make_processor(family), 2 * tiny_qwen.PATCH_SIZES[family]
    images = [image(rows * block, columns * block) for _, rows, columns in image_extents]
    videos = [video(n + 1, rows * block, columns * block) for n, rows, columns in video_extents]
    text = "<|vision_start|><|image_pad|><|vision_end|>" * len(images)
    text += "<|vision_start|><|video_pad|><|vision_end|>" * len(videos)

    def run(each):
        timing = {"do_sample_frames": False, "video_metadata": [metadata(len(v)) for v in videos]}
        return each(
            text=[text],
            images=images,
            videos=videos,
            images_kwargs={"do_resize": False},
            videos_kwargs={"do_resize": False, **timing},
            return_tensors="pt",
        )

    ours, count = used_the_kernel(lambda: run(with_shortcuts(processor)))
    assert_same(ours, run(processor))
    assert count == 2


def image_processors():
    names = ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorPil")
    if transformers.__version__.startswith("4."):
        names = ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast")
    return [getattr(transformers, name) for name in names if hasattr(transformers, name)]


@pytest.mark.parametrize("kind", image_processors())
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"return_tensors": "np"},
        {"return_tensors": "pt", "image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.5, 0.7]},
        {"do_normalize": False},
        {"image_mean": 0.3, "image_std": 0.7, "rescale_factor": 1 / 256},
        {"patch_size": 8, "merge_size": 1, "temporal_patch_size": 1},
    ],
)
@pytest.mark.parametrize("form", ["one", "nested", "tensors"])
def test_settings_and_forms(kind, keywords, form):
    if keywords.get("return_tensors") == "np" and kind.__name__.endswith("Fast"):
        pytest.skip("this processor gives only tensors")
    part, keywords = kind(patch_size=16), {"do_resize": False, **keywords}
    media = {"one": image(), "nested": [[image()], [image(32, 32)]], "tensors": [*video(2, 32, 64)]}
    ours, count = used_the_kernel(lambda: preprocess(part, part, media[form], keywords))
    assert_same(ours, part(media[form], **keywords))
    assert count == 1


@pytest.mark.parametrize("family", tiny_qwen.PATCH_SIZES)
def test_the_usual_processors_need_no_table_for_an_image(family, monkeypatch):
    part, keywords = make_processor(family).image_processor, {"do_resize": False}
    picture = image(*[2 * part.patch_size] * 2)
    preprocess(part, part, picture, keywords)
    calls, patches = [], patch_kernel.patches
    monkeypatch.setattr(patch_kernel, "patches", lambda *a: calls.append(a) or patches(*a))
    assert_same(preprocess(part, part, picture, keywords), part(picture, **keywords))
    if not transformers.__version__.startswith("4."):  # whose default rescales in doubles
        assert calls[0][-1] is not None


def test_a_changed_processor_is_tried_afresh():
    part = transformers.Qwen2VLImageProcessor(patch_size=16, do_resize=False)
    before = preprocess(part, part, image(), {})["pixel_values"]
    part.image_mean = [0.0, 0.1, 0.2]
    assert_same(after := preprocess(part, part, image(), {}), part(image()))
    assert not np.array_equal(before, after["pixel_values"])


@pytest.mark.parametrize(
    ("media", "keywords"),
    [
        (image(50, 70), {"do_resize": True}),
        (image().convert("L"), {}),
        (np.asarray(image()).copy(), {}),
        (video(1, 64, 96)[0].float(), {}),
        (image(), {"do_rescale": False, "do_normalize": False}),  # stays 8-bit
    ],
)
def test_what_is_left_to_the_processor(media, keywords):
    part = transformers.Qwen2VLImageProcessor(patch_size=16, do_resize=False)
    ours, count = used_the_kernel(lambda: preprocess(part, part, media, keywords))
    assert_same(ours, part(media, **keywords))
    assert count == 0 or "do_rescale" in keywords


def test_a_processor_that_does_more_than_map_values_fails_the_self_test():
    part = transformers.Qwen2VLImageProcessor(patch_size=16, do_resize=False)

    def mirroring(images, **keywords):
        return part([each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for each in images])

    part.mirrors = True
    assert_same(preprocess(part, mirroring, [image()], {}), mirroring([image()]))


def test_a_users_subclass_is_always_called():
    class Mine(transformers.Qwen2VLImageProcessor):
        pass

    part = Mine(patch_size=16, do_resize=False)
    assert used_the_kernel(lambda: preprocess(part, part, image(), {}))[1] == 0


def test_a_size_that_does_not_divide_gets_the_processors_own_error():
    part = transformers.Qwen2VLImageProcessor(patch_size=16, do_resize=False)
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        preprocess(part, part, image(50, 70), {})

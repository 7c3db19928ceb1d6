"""Measuring from headers tells what loading gives."""

import pytest

from qwen_vl_safe import MediaError, Options, fetch_video
from qwen_vl_safe._loader.handlers import Item, shape_of
from qwen_vl_safe._loader.making import make_loader


def measured(part, kind="video", scrutiny="least", **options):
    loader = make_loader(options=Options(**options))
    return loader.handler_for(Item(kind, part)).measure(loader.job(1), scrutiny)[0]


def loaded(part, kind="video", **options):
    loader = make_loader(options=Options(**options))
    return shape_of(loader.handler_for(Item(kind, part)).load(loader.job(1))[0])


@pytest.mark.parametrize(
    ("keys", "options"),
    [({}, {}), ({"video_start": 0.3}, {"sample_by": "time"}), ({}, {"sample_by": "index"})],
)
def test_of_every_valid_video(videos, keys, options):
    names = videos.named("valid")
    assert len(names) > 30
    for name in names:
        part = {"video": videos(name), "max_frames": 4, "max_pixels": 6000, **keys}
        try:
            expected = loaded(part, **options)
        except MediaError as error:
            with pytest.raises(type(error)):
                measured(part, **options)
            continue
        assert measured(part, **options) == expected, name
        assert len(expected.times) == expected.frames


@pytest.mark.parametrize("rates", [{}, {"sample_fps": 3, "raw_fps": 25}, {"raw_fps": 0.5}])
def test_of_a_frame_list(jpeg, rates):
    part = {"video": [None, jpeg(1), jpeg(2)], **rates}
    shape = measured(part)
    assert shape == loaded(part) == measured(part, scrutiny="frames")
    rate = rates.get("sample_fps", 2)
    assert shape.times == pytest.approx([position / rate for position in range(4)])
    assert (shape.source_size, shape.sample_fps) == ((120, 160), rate)


def test_of_a_pair_and_of_a_cached_clip(short_clips, tmp_path):
    part = {"video": short_clips[0]}
    (frames, metadata), first = fetch_video(part, return_video_metadata=True), loaded(part)
    for _ in range(2):
        assert loaded(part, cache_dir=tmp_path) == first
    metadata["frames_indices"].pop()
    pair = {"video": (frames[:-1], metadata)}
    assert measured(pair) == loaded(pair)
    assert measured(pair).times == (*first.times[:-1], first.times[-2])


@pytest.mark.parametrize("scrutiny", ["least", "frames"])
def test_of_an_image(jpeg, scrutiny):
    part = {"image": jpeg()}
    expected = loaded(part, "image")._replace(source_size=(120, 160))
    assert measured(part, "image", scrutiny) == expected

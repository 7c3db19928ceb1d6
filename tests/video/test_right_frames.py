"""The frame returned is the frame that frames_indices names, in any container."""

from functools import partial

import av
import numpy as np
import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import UPRIGHT
from qwen_vl_safe._video.pyav.convert import Converter
from qwen_vl_safe._video.pyav.versions import chroma_location
from tests.support.barcode import codes_of, draw
from tests.support.calls import chat, video
from tests.support.encoding import encode, set_display_matrix

SAMPLINGS = [{}, {"nframes": 38}, {"video_start": 0.02, "video_end": 3.7, "fps": 3}]


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keys", SAMPLINGS, ids=["default", "dense", "range"])
def test_valid_clips(videos, keys, threads):
    names = videos.named("valid")
    assert len(names) == 63
    for name in names:
        truth = videos.truth[name]
        if "video_start" in keys and len(truth["codes"]) == 1:
            continue
        options = {"threads": threads, "sample_by": "index" if "vfr" in name else None}
        loaded = video(videos(name), options, **keys)
        assert codes_of(loaded.frames) == [truth["codes"][i] for i in loaded.indices], name
        assert loaded.frames.shape[2:] == safe.smart_resize(*truth["size"][::-1]), name
        assert set(loaded.kinds) <= {"frames_repeated"}, name
        if "video_start" not in keys:
            assert loaded.metadata["total_num_frames"] == len(truth["codes"]), name


def test_real_times(videos):
    for name in videos.named("valid"):
        times = videos.truth[name]["times"]
        asked = [times[-1], times[len(times) // 2], 0.0]
        assert safe.fetch_frames(videos(name), asked).seconds == pytest.approx(asked, abs=2e-3), (
            name
        )


@pytest.mark.parametrize("name", ["vfr.mp4", "vfr.mkv"])
def test_variable_rate_range_goes_by_time(videos, name):
    loaded = video(videos(name), {"sample_by": "index"}, video_start=2, video_end=6)
    times = [videos.truth[name]["times"][i] for i in loaded.indices]
    assert (times[0], times[-1], len(times)) == (2, 6, 8)
    assert loaded.sample_fps == pytest.approx(8 / 4.2)


def test_frames_repeat_when_there_are_too_few(videos):
    assert video(videos("frames_1.mp4")).indices == [0, 0]
    loaded = video(videos("frames_3.mp4"), nframes=6)
    assert codes_of(loaded.frames) == [0, 0, 1, 1, 2, 2] and loaded.kinds == ["frames_repeated"]


@pytest.mark.parametrize(
    "keys", [{"video_start": 7}, {"video_start": 3, "video_end": 2}, {"video_end": -1}]
)
@pytest.mark.parametrize("name", ["frames_3.mp4", "plain.mkv", "h264_bframes.avi"])
def test_empty_range(videos, name, keys):
    with pytest.raises(safe.EmptyVideoError, match="holds no frame"):
        video(videos(name), **keys)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_mirrored_display_matrix(tmp_path, degrees):
    """The matrix turns first and then mirrors, so the stored frame is the reverse of that."""
    stored = np.ascontiguousarray(np.rot90(draw(5)[:, ::-1], -degrees // 90))
    with av.open(str(path := tmp_path / "mirrored.mp4"), "w") as out:
        stream = out.add_stream("libx264", rate=25)
        stream.height, stream.width = stored.shape[:2]
        out.mux(stream.encode(av.VideoFrame.from_ndarray(stored, format="rgb24")) + stream.encode())
    set_display_matrix(path, degrees, mirror=True)
    assert codes_of(video(path).frames) == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        (
            "layers.mp4",
            "libx265",
            {"x265-params": "temporal-layers=3:keyint=50:log-level=none:pools=none"},
        ),
        ("interlaced.ts", "libx264", {"x264-params": "tff=1:keyint=25:bframes=3"}),
        ("altref.webm", "libvpx", {"auto-alt-ref": "1", "lag-in-frames": "16", "b": "300k"}),
        (
            "altref9.mkv",
            "libvpx-vp9",
            {"auto-alt-ref": "6", "lag-in-frames": "25", "cpu-used": "8", "crf": "20"},
        ),
        ("av1.mp4", "libsvtav1", {"preset": "8", "g": "48", "crf": "15"}),
        ("av1.mkv", "libsvtav1", {"preset": "12", "g": "2"}),
        ("plain.avi", "mpeg4", {"g": "12", "b": "400k"}),
        ("plain.wmv", "wmv2", {"g": "12", "b": "600k"}),
    ],
)
def test_other_encodings(tmp_path, name, codec, options):
    encode(path := tmp_path / name, range(100), codec=codec, options=options)
    dense = video(path, nframes=100)
    assert codes_of(dense.frames) == list(range(100)) and not dense.repairs
    for count in (6, 14, 30):
        sparse = video(path, nframes=count)
        assert torch.equal(sparse.frames, dense.frames[sparse.indices]) and not sparse.repairs


@pytest.mark.parametrize("box", [b"ctts", b"stss"])
def test_mp4_whose_tables_mislead(videos, box):
    """Without the first, frames look unreordered; without the second, all look like keyframes."""
    data = videos.bytes("plain.mp4").replace(b"edts", b"free")
    at = data.rindex(box)
    loaded = video(data[:at] + b"free" + data[at + 4 :], nframes=10)
    assert codes_of(loaded.frames) == loaded.indices and not loaded.repairs


@pytest.mark.slow
def test_public_files_agree_with_a_front_to_back_decode(public_media, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_SAMPLE_BY", "index")  # so that an index names its own frame
    monkeypatch.setenv("QWEN_VL_SAFE_APPEARANCE", "stored")
    turned = {"decord_video_90.mov", "decord_video_180.mov", "ax_sample_rotate_and_reflect.mp4"}
    for path in [*sorted((public_media / "videos").iterdir()), public_media / "decord_hangs.mp4"]:
        frames, metadata, _ = safe.vision_process._read_video_decord({"video": path, "nframes": 8})
        total = 0
        with av.open(str(path)) as container:
            stream = container.streams.best("video")
            converter = Converter(partial(chroma_location, stream))
            converter.orientation = UPRIGHT  # the turn is worked out apart, below
            for total, frame in enumerate(container.decode(stream), 1):
                if total - 1 in metadata["frames_indices"]:
                    expected = np.rot90(converter.pixels(frame), frame.rotation // 90)
                    ours = (
                        frames[metadata["frames_indices"].index(total - 1)].permute(1, 2, 0).numpy()
                    )
                    forms = (
                        [expected, expected[::-1], expected[:, ::-1]]
                        if "reflect" in path.name
                        else [expected]
                    )
                    assert any(np.array_equal(ours, form) for form in forms), path.name
                    assert bool(frame.rotation) == (path.name in turned)
        assert metadata["total_num_frames"] == total, path.name
        repairs = safe.load_vision(chat({"video": path, "nframes": 2}), image_patch_size=14).repairs
        assert not repairs, path.name


def test_fast_and_uint8_modes(tmp_path):
    synthetic.encode(path := tmp_path / "clip.mp4", synthetic.footage(Size(360, 640), 30))
    exact = video(path, max_pixels=120_000)
    assert torch.equal(
        video(path, {"dtype": "uint8"}, max_pixels=120_000).frames, exact.frames.byte()
    )
    fast = video(path, {"resize": "fast"}, max_pixels=120_000)
    assert fast.metadata == exact.metadata and (fast.frames - exact.frames).abs().mean() < 0.5


def test_tolerance_moves_frames_to_keyframes(videos):
    loaded = video(videos("plain.mp4"), {"frame_tolerance_s": 0.5}, nframes=4)
    assert codes_of(loaded.frames) == loaded.indices and loaded.indices[:3] == [0, 50, 100]
    assert not loaded.repairs


def test_default_device_is_ignored(videos):
    with torch.device("meta"):
        assert video(videos("plain.mp4"), {"threads": 1}).frames.device.type == "cpu"


def test_a_long_pause_in_an_avi_is_no_damage(tmp_path):
    """The muxer fills it with empty chunks, which the demuxer passes over."""
    ms = [40 * n + 2000 * (n > 30) for n in range(60)]
    encode(path := tmp_path / "pause.avi", range(60), ms=ms, params="bframes=0")
    loaded = video(path, {"sample_by": "index"}, nframes=60)
    assert codes_of(loaded.frames) == list(range(60)) and not loaded.repairs

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._video.pyav.reader import PyAVReader
from tests.support.barcode import codes_of
from tests.support.calls import chat, forbid
from tests.support.encoding import encode


def test_episodes_in_one_av1_file(tmp_path):
    encode(
        path := tmp_path / "file-000.mp4",
        range(90),
        codec="libsvtav1",
        options={"g": "2", "preset": "12"},
    )
    frames = safe.fetch_frames(path, torch.tensor([1.2 + 0.08, 0.0, 1.2, 0.0, 3.56]), 1e-4)
    assert codes_of(frames.data) == [32, 0, 30, 0, 89]
    assert frames.data.dtype == torch.uint8 and frames.data.shape[1:] == (3, 120, 160)
    assert frames.seconds == pytest.approx([1.28, 0, 1.2, 0, 3.56])


def test_nearest_frame_and_tolerance(videos):
    assert codes_of(safe.fetch_frames(videos("start_10s.mkv"), [-1, 0.019, 0.021, 99]).data) == [
        0,
        0,
        1,
        149,
    ]
    for time in (0.02, 6.0):
        with pytest.raises(safe.InvalidElementError, match="start_10s.mkv.*tolerance_s"):
            safe.fetch_frames(videos("start_10s.mkv"), [0, time], 1e-4)


def test_damage(videos):
    repairs = []
    frames = safe.fetch_frames(videos("zeroed_faststart.mp4"), [3.8], on_repair=repairs.append)
    assert (codes_of(frames.data), frames.seconds, repairs[0].kind) == (
        [100],
        [4.0],
        "frames_replaced",
    )
    with pytest.raises(safe.InvalidElementError, match="damaged there"):
        safe.fetch_frames(videos("zeroed_faststart.mp4"), [3.8], 1e-4)


@pytest.mark.parametrize(("times", "tolerance"), [([], None), (3, None), ("12", None), ([0], -1)])
def test_wrong_arguments(videos, times, tolerance):
    with pytest.raises(safe.RequestError):
        safe.fetch_frames(videos("plain.mp4"), times, tolerance)


def test_counting_tokens_decodes_nothing(videos, monkeypatch):
    forbid(monkeypatch, PyAVReader, "decode")
    parts = [
        {"video": videos(name)} for name in ("plain.mp4", "rotate_90.mp4", "plain.mkv", "mpegts.ts")
    ]
    assert safe.count_vision_tokens(chat(*parts), image_patch_size=14) == [6 * 10 * 14] * 4

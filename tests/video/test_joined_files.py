"""Files that were joined with ``cat``."""

import numpy as np
import pytest

import qwen_vl_safe as safe
from tests.support.barcode import codes_of
from tests.support.calls import video
from tests.support.encoding import FPS, encode

KINDS = {
    "B-frames": {},
    "sound": {"audio": 1},
    "WebM": {"codec": "libvpx-vp9", "fmt": "webm"},
    "live": {"pipe": True, "fmt": "matroska"},
}


@pytest.fixture
def recording(tmp_path):
    def make(number, **settings):
        encode(path := tmp_path / "part.mkv", range(30 * number, 30 * number + 30), **settings)
        return path.read_bytes()

    return make


@pytest.mark.parametrize("order", [(0, 1), (0, 1, 2, 3), (0, 0, 1), (0, 0, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_at_its_time(recording, kind, order):
    parts = {number: recording(number, **KINDS[kind]) for number in set(order)}
    codes, repairs = [30 * number + n for number in order for n in range(30)], []
    with safe.open_video(b"".join(map(parts.get, order)), on_repair=repairs.append) as opened:
        assert codes_of(opened.read(range(opened.num_frames)).data) == codes
        assert opened.seconds == pytest.approx(np.arange(len(codes)) / FPS)
    assert not repairs


def test_mxf_files_keep_their_rate(recording):
    mxf = {"fmt": "mxf", "codec": "mpeg2video", "mux": {"strict": "unofficial"}}
    loaded = video(recording(0, **mxf) + recording(1, **mxf))
    assert codes_of(loaded.frames) == loaded.indices and loaded.indices[-1] == 59
    assert loaded.metadata["fps"] == pytest.approx(FPS)


def test_a_live_recording_after_finished_ones(recording):
    data = recording(0) + recording(1) + recording(2, **KINDS["live"])
    loaded = video(data)
    assert codes_of(loaded.frames) == loaded.indices and loaded.indices[-1] == 89


@pytest.mark.parametrize("finished", [0, 1])
def test_what_is_not_read_after_a_live_recording_is_reported(recording, finished):
    start = recording(0) * finished + recording(finished, **KINDS["live"])
    assert not video(start).repairs
    loaded = video(start + recording(finished + 1))
    assert codes_of(loaded.frames) == loaded.indices
    assert loaded.kinds[0] == "truncated" and loaded.repairs[0].lost > 0.25


@pytest.mark.parametrize("last", ["cut", "coded otherwise"])
def test_what_cannot_be_read_is_reported(recording, last):
    third = recording(2, size=(320, 240))
    if last == "cut":
        third = recording(2)[: len(recording(2)) * 2 // 3]
    data = recording(0) + recording(1) + third
    loaded = video(data)
    assert codes_of(loaded.frames) == loaded.indices and loaded.indices[-1] >= 55
    assert loaded.kinds[0] == "truncated" and 0.05 < loaded.repairs[0].lost < 0.6
    with pytest.raises(safe.DecodeError):
        video(data, {"max_damage": 0})


@pytest.mark.parametrize(
    "settings",
    [
        {"fmt": "mp4"},
        {"fmt": "mp4", "mux": {"movflags": "faststart"}},
        {"fmt": "flv"},
        {"fmt": "ivf", "codec": "libvpx"},
        {"fmt": "asf", "codec": "wmv2", "options": {"b": "400k"}},
    ],
)
def test_other_containers_report_the_files_that_are_left_out(recording, settings):
    assert not video(recording(0, **settings)).repairs
    loaded = video(b"".join(recording(number, **settings) for number in range(3)))
    assert codes_of(loaded.frames) == loaded.indices
    assert (loaded.kinds, loaded.repairs[0].lost) == (["truncated"], pytest.approx(2 / 3, abs=0.1))

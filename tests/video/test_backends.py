"""One contract for every real library, and the chain that joins them."""

import pickle
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import MemoryBlob
from qwen_vl_safe._video.backends.isolated import IsolatedReader
from qwen_vl_safe._video.backends.libraries import ForeignReader
from qwen_vl_safe._video.protocol import BackendBugError, CannotReadError, ReadSettings
from qwen_vl_safe._video.pyav import reader as pyav_reader
from tests.support.barcode import codes_of, draw
from tests.support.calls import video
from tests.support.libraries import backend_works

BACKENDS = ("pyav", "torchcodec", "decord", "torchvision")
EVERYDAY = (
    "plain.mp4",
    "plain.mkv",
    "vp9.webm",
    "rotate_90.mp4",
    "rotate_90.mkv",
    "cam1:12:30.mp4",
    "frames_1.mp4",
)
needs_fallback = pytest.mark.skipif(
    not any(map(backend_works, BACKENDS[1:])), reason="needs a second backend"
)


@pytest.fixture(params=BACKENDS)
def only(request):
    if not backend_works(request.param):
        pytest.skip(f"{request.param} does not work here")
    return {"backends": (request.param,), "timeout_s": 120}


def test_contract_everyday_files_give_the_same_bits(videos, only):
    for name in EVERYDAY:
        loaded, expected = video(videos(name), only), video(videos(name))
        assert torch.equal(loaded.frames, expected.frames), name
        assert loaded.metadata == {**expected.metadata, "video_backend": only["backends"][0]}


def test_contract_bytes_and_ranges(videos, only):
    loaded = video(videos.bytes("b_pyramid.mp4"), only, video_start=2, video_end=4, nframes=4)
    assert codes_of(loaded.frames) == loaded.indices == [50, 67, 83, 100]


@pytest.mark.slow
def test_contract_right_frames_or_a_refusal(videos, only):
    read = 0
    for name in videos.named("valid") + videos.named("damaged"):
        try:
            loaded = video(videos(name), {**only, "sample_by": "index"})
        except safe.DecodeError as error:
            assert f"{only['backends'][0]}: " in str(error)
        else:
            assert codes_of(loaded.frames) == [
                videos.truth[name]["codes"][i] for i in loaded.indices
            ], name
            read += 1
    assert read >= 45


def test_contract_unreadable_files(videos, only):
    for name in videos.named("unreadable"):
        with pytest.raises((safe.DecodeError, safe.EmptyVideoError), match=name):
            video(videos(name), only)


@pytest.mark.parametrize("prefix", [b"", b"ID3\x04\0\0\0\0\0\0"], ids=["plain", "behind a tag"])
def test_contract_playlists_open_nothing(videos, only, server, tmp_path, monkeypatch, prefix):
    url = server.url("/segment.ts", lambda handler: handler.send_error(404))
    monkeypatch.chdir(Path(videos("plain.mp4")).parent)
    for name, text in {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{url}\n#EXT-X-ENDLIST\n",
        "list.mp4": "ffconcat version 1.0\nfile plain.mp4\n",
    }.items():
        (tmp_path / name).write_bytes(prefix + text.encode())
        with pytest.raises(safe.DecodeError):
            video(tmp_path / name, only)
    assert not server.requests


@pytest.mark.slow
@needs_fallback
def test_a_failure_part_way_starts_again_on_the_next_backend(videos, monkeypatch):
    def read(self, indices, deliver):
        deliver(indices[0], torch.zeros(120, 160, 3, dtype=torch.uint8).numpy())
        raise CannotReadError("it gave up")

    monkeypatch.setattr(pyav_reader.PyAVReader, "read", read)
    loaded = video(videos("plain.mp4"))
    assert codes_of(loaded.frames) == loaded.indices and loaded.metadata["video_backend"] != "pyav"
    assert loaded.kinds == ["backend_fallback"] and "pyav: it gave up" in loaded.repairs[0].detail


@pytest.mark.parametrize("name", ["torchcodec", "decord"])
def test_backends_manage_without_pyav(videos, name):
    if not backend_works(name):
        pytest.skip(f"{name} does not work here")
    settings, frames = ReadSettings(safe.Options(), 1, Deadline(120), pyav_crashed=True), {}
    with MemoryBlob(videos.bytes("b_pyramid.mp4")) as blob:
        reader = IsolatedReader(name, blob, settings)
        reader.read([1, 2, 77], frames.__setitem__)
        reader.close()
    assert len(reader.timeline) == 150
    assert codes_of(torch.tensor(each).permute(2, 0, 1) for each in frames.values()) == [1, 2, 77]


def test_an_absent_backend_is_passed_over(videos, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    loaded = video(videos("plain.mp4"), {"backends": ("decord", "pyav")})
    assert loaded.kinds == ["backend_fallback"] and "not installed" in loaded.repairs[0].detail
    with pytest.raises(safe.BackendUnavailableError, match="pip install decord"):
        video(videos("plain.mp4"), {"backends": "decord", "on_unreadable": "placeholder"})


def test_the_last_error_gives_every_reason():
    with pytest.raises(
        safe.DecodeError, match="pyav: .*torchcodec: .*decord: .*torchvision: "
    ) as e:
        video(bytes(range(1, 256)) * 20)
    assert "pip install" not in str(e.value)  # no other backend would take such a file


def test_damage_that_was_found_is_not_handed_to_a_blinder_backend(videos):
    with pytest.raises(safe.DecodeError, match="max_damage") as raised:
        video(videos("zeroed_faststart.mp4"), {"max_damage": 0.1})
    assert "decord" not in str(raised.value)


def test_the_file_on_which_decord_hangs(public_media):
    path = public_media / "decord_hangs.mp4"
    expected = video(path)
    assert expected.metadata["total_num_frames"] == 92
    if not backend_works("decord"):
        pytest.skip("needs decord")
    # It hangs when it seeks or reads past the real end, and we ask it to do neither.
    assert torch.equal(video(path, {"backends": "decord", "timeout_s": 60}).frames, expected.frames)


@needs_fallback
def test_a_backend_that_breaks_in_an_unforeseen_way_falls_back(videos, monkeypatch):
    monkeypatch.delattr(pyav_reader, "Streams")
    loaded = video(videos.bytes("plain.mp4"))
    assert codes_of(loaded.frames) == loaded.indices
    assert "pyav: NameError" in loaded.repairs[0].detail


def test_a_bug_in_the_callers_own_code_is_not_blamed_on_the_backend(videos, monkeypatch):
    monkeypatch.setattr(safe.vision_process, "smart_resize", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        video(videos("plain.mp4"))


@pytest.mark.parametrize("wrong", ["nothing", "the frame", "the colours"])
def test_another_library_is_held_to_pyavs_first_frame(videos, wrong):
    class Library:
        rotates = False

        def frames(self):
            return (partial(self.seek, index, 0) for index in range(150))

        def seek(self, index, seconds):
            pixels = draw(index + (wrong == "the frame"))
            return pixels[..., ::-1] if wrong == "the colours" else pixels

    settings, frames = ReadSettings(safe.Options(), 1, Deadline(120)), {}
    reader = ForeignReader(MemoryBlob(videos.bytes("plain.mp4")), settings, lambda _: Library())
    if wrong == "nothing":
        reader.read([77], frames.__setitem__)
        assert list(frames) == [77]
    else:
        with pytest.raises(CannotReadError, match="its first frame has other content"):
            reader.read([77], frames.__setitem__)
        assert not frames


@pytest.mark.parametrize("on_unreadable", ["raise", "placeholder"])
@pytest.mark.parametrize(
    ("name", "backends"), [("plain.mp4", ("pyav",)), (None, BACKENDS)], ids=["alone", "all fail"]
)
def test_our_own_bug_is_raised_if_no_backend_takes_over(
    videos, monkeypatch, on_unreadable, name, backends
):
    monkeypatch.setattr(pyav_reader, "Streams", lambda *_: 1 / 0)
    source = videos(name) if name else bytes(range(1, 256)) * 20
    with pytest.raises(ZeroDivisionError):
        video(source, {"backends": backends, "on_unreadable": on_unreadable})


def test_a_bug_keeps_its_type_across_processes():
    sent = pickle.loads(pickle.dumps(BackendBugError(KeyError("slot"))))
    assert type(sent.bug) is KeyError and str(sent) == "KeyError: 'slot'"

"""Damage that decoders take without complaint, and valid files that resemble it."""

import io
import os
import re
import struct
from itertools import pairwise

import av
import numpy as np
import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._video.pyav import versions
from qwen_vl_safe._video.pyav.convert import Converter
from tests.support import footage
from tests.support.calls import video
from tests.support.encoding import FPS, boxes

FRAMES = 72
AS_STORED = {"min_pixels": 28 * 28}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")

    def make(codec, container="mp4", sound=False, seed=0, **mux):
        if not (source := folder / f"{codec}{seed}.mp4").exists():
            footage.film(source, codec, FRAMES, seed=seed)
        return footage.wrap(source, container, sound, **mux)

    return make


def load(data, nframes=FRAMES, **options):
    return video(data, {"backends": ("pyav",), **options}, nframes=nframes, **AS_STORED)


def packets(data):
    with av.open(io.BytesIO(data)) as container:
        return [(p.pos, p.size) for p in container.demux(video=0) if p.size]


def inside(data, packet):
    position, size = packets(data)[packet]
    return position + size // 2


def assert_intact(loaded, original):
    assert torch.equal(loaded.frames, load(original).frames[loaded.indices])


def share_lost(loaded):
    """A cut's share is of the whole, and that of replaced frames is of what the cut leaves."""
    return 1 - np.prod([1 - repair.lost for repair in loaded.repairs])


@pytest.mark.parametrize("codec", footage.ENCODERS)
@pytest.mark.parametrize("damage", [footage.zeroed, footage.dropped, footage.repeated])
def test_a_packet_that_still_decodes_replaces_no_frame(clip, codec, damage):
    data = clip(codec)
    start = inside(data, 37)
    loaded = load(damage(data, start, start + 4096), 24)
    assert "frames_replaced" in loaded.kinds
    assert_intact(loaded, data)


@pytest.mark.parametrize("codec", footage.ENCODERS)
def test_damage_in_the_last_packet_decoded_is_found(clip, codec):
    data = clip(codec)
    keyframe = max(range(30, 40), key=lambda number: packets(data)[number][1])
    start = inside(data, keyframe)
    repairs = []
    with safe.open_video(footage.dropped(data, start, start + 100), on_repair=repairs.append) as it:
        (used,) = it.read([36]).indices
    assert used < 36 and repairs[-1].kind == "frames_replaced"


@pytest.mark.parametrize("codec", ["av1", "h264"])
@pytest.mark.parametrize("damage", [footage.zeroed, footage.dropped])
def test_a_fragmented_mp4_that_breaks_tells_its_real_loss(clip, codec, damage):
    data = clip(codec, "fragmented mp4")
    header = [found.start() for found in re.finditer(b"moof", data)][3]
    broken = damage(data, header - 600, header + 1000)
    loaded = load(broken, 8)
    assert_intact(loaded, data)
    assert share_lost(loaded) == pytest.approx(1 - (max(loaded.indices) + 1) / FRAMES, abs=0.05)
    with pytest.raises(safe.DecodeError, match="max_damage is 0.4"):
        load(broken, 8, max_damage=0.4)


def test_a_missing_fragment_keeps_its_place(clip):
    data = clip("vp9", "fragmented mp4", movflags="frag_keyframe+empty_moov+default_base_moof")
    starts = [found.start() - 4 for found in re.finditer(b"moof", data)]
    loaded = load(footage.dropped(data, starts[2], starts[3]), 24)
    assert_intact(loaded, data)
    assert share_lost(loaded) == pytest.approx(12 / FRAMES, abs=0.02)


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts"])
def test_a_lost_stretch_has_its_real_share_however_few_frames_are_sampled(clip, container):
    data = clip("h264", container)
    broken = footage.zeroed(data, inside(data, 13), inside(data, 46))
    loaded = load(broken, 4)
    assert_intact(loaded, data)
    assert share_lost(loaded) == pytest.approx(35 / FRAMES, abs=0.04)


@pytest.mark.parametrize("container", ["mkv", "ts", "fragmented mp4"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 3] + data,
        lambda data: data[: len(data) // 2] + data[:9000] + data,
        lambda data: footage.repeated(data, len(data) // 4, len(data) // 4 * 3),
    ],
    ids=["restarted", "restarted twice", "resumed too early"],
)
def test_a_repeated_stretch_is_reported_and_not_shown(clip, container, damage):
    data = clip("hevc", container, sound=True)
    loaded = load(damage(data), 24, max_damage=1)
    assert_intact(loaded, data)
    assert "truncated" in loaded.kinds
    if container != "fragmented mp4":
        assert loaded.metadata["total_num_frames"] == FRAMES and share_lost(loaded) == 0
    with pytest.raises(safe.DecodeError, match="max_damage is 0"):
        load(damage(data), max_damage=0)


def test_a_restarted_download_reads_the_same_every_time(clip, tmp_path):
    data = clip("h264", "mkv")
    (path := tmp_path / "restarted.mkv").write_bytes(data[:20_000] + data)
    for _ in range(3):
        loaded = load(path)
        assert loaded.kinds == ["truncated"]
        assert_intact(loaded, data)


@pytest.mark.parametrize(
    ("container", "seeds"), [("ts", (0, 1)), ("ts", (0, 0)), ("ts", (0, 0, 0)), ("mkv", (0, 1))]
)
def test_joined_recordings_are_no_damage(clip, container, seeds):
    loaded = load(b"".join(clip("h264", container, seed=seed) for seed in seeds), 8)
    assert not loaded.repairs and loaded.metadata["total_num_frames"] == FRAMES * len(seeds)


@pytest.mark.parametrize("container", footage.CONTAINERS)
def test_a_variable_rate_is_no_damage(tmp_path, container):
    ms = np.cumsum([900 if index % 12 == 0 else 40 for index in range(48)]).tolist()
    data = footage.wrap(footage.film(tmp_path / "a.mp4", "h264", 48, ms=ms), container, sound=True)
    loaded = load(data + b"a trailer that some phones append" * (container != "ts"), 40)
    with av.open(io.BytesIO(data)) as source:
        shown = sum(1 for _ in source.decode(video=0))
    assert not loaded.repairs and loaded.metadata["total_num_frames"] == shown


@pytest.mark.parametrize(("codec", "container"), [("hevc", "mp4"), ("h264", "mkv"), ("hevc", "ts")])
def test_zeros_that_end_like_a_start_code(clip, codec, container):
    data = clip(codec, container)
    start = max(packets(data)[20:], key=lambda span: span[1])[0] + 2 * 188 + 20
    loaded = load(data[:start] + bytes(32) + b"\1\xee" + data[start + 34 :])
    assert loaded.kinds == ["frames_replaced"]
    assert_intact(loaded, data)


def test_zeros_that_run_on_into_the_sound(clip):
    data = clip("vp9", sound=True)
    spans = packets(data)
    end = next(p + n for (p, n), (after, _) in pairwise(spans[20:]) if p + n < after)
    loaded = load(footage.zeroed(data, end - 20, end + 20))
    assert loaded.kinds == ["frames_replaced"]
    assert_intact(loaded, data)


def write_flat(path, encoder, options, size, pixel_format="yuv420p", rate=FPS):
    with av.open(str(path), "w") as out:
        stream = out.add_stream(encoder, rate=rate, options=options)
        (stream.width, stream.height), stream.pix_fmt = size, pixel_format
        for level in (0, 0, 128, 128):
            pixels = np.full((*size[::-1], 3), level, np.uint8)
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        out.mux(stream.encode())
    return path


@pytest.mark.parametrize(("suffix", "size"), [("mp4", (1280, 720)), ("ts", (1920, 1080))])
def test_avc_intras_padding_is_no_damage(tmp_path, suffix, size):
    options = {"avcintra-class": "100", "threads": "1"}
    path = write_flat(tmp_path / f"a.{suffix}", "libx264", options, size, "yuv422p10le", 50)
    assert bytes(150) in path.read_bytes() or versions.MAJOR >= 19  # whose MP4 muxer strips it
    assert not video(path, nframes=4, max_pixels=20_000).repairs


@pytest.mark.parametrize("codec", ["vp9", "av1"])
def test_flat_pictures_are_no_damage(tmp_path, codec):
    path = write_flat(tmp_path / "a.mp4", *footage.ENCODERS[codec], (640, 360))
    assert not video(path, nframes=4, max_pixels=20_000).repairs


def with_two_sample_entries(folder, qualities):
    """Two recordings in one MP4 track, each with its own codec parameters."""
    encoder, options = footage.ENCODERS["h264"]
    entries, samples = [], []
    for seed, quality in enumerate(qualities):
        with av.open(str(path := folder / "part.mp4"), "w") as out:
            stream = out.add_stream(encoder, rate=FPS, options={**options, **quality, "g": "12"})
            (stream.width, stream.height), stream.pix_fmt = (84, 56), "yuv420p"
            for pixels in footage.scene(36, (84, 56), seed):
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            out.mux(stream.encode())
        data = path.read_bytes()
        entry = data[data.rindex(b"stsd") + 12 :]
        entries.append(entry[: int.from_bytes(entry[:4], "big")])
        samples.append(data)

    with av.open(str(path := folder / "joined.mp4"), "w") as out:
        stream = None
        for part, data in enumerate(samples):
            with av.open(io.BytesIO(data)) as source:
                stream = stream or out.add_stream_from_template(source.streams.video[0])
                shift = round(part * 36 / FPS / source.streams.video[0].time_base)
                for packet in [each for each in source.demux(video=0) if each.size]:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
    data = path.read_bytes()
    chunks = [packets(data)[first][0] for first in (0, 36)]
    tables = {
        b"stsd": struct.pack(">II", 0, 2) + b"".join(entries),
        b"stsc": struct.pack(">8I", 0, 2, 1, 36, 1, 2, 36, 2),
        b"stco": struct.pack(">4I", 0, 2, *chunks),
    }

    def rebuild(kind, box):
        is_parent = kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl")
        payload = b"".join(rebuild(*each) for each in boxes(box[8:])) if is_parent else box[8:]
        payload = tables.get(kind, payload)
        return struct.pack(">I4s", 8 + len(payload), kind) + payload

    path.write_bytes(b"".join(rebuild(*each) for each in boxes(data)))
    return path, torch.cat([load(part, 36).frames for part in samples])


@pytest.mark.parametrize(
    "qualities", [[{"crf": "18"}, {"crf": "32"}], [{"coder": "cabac"}, {"coder": "cavlc"}]]
)
def test_each_sample_entry_decodes_with_its_own_parameters(tmp_path, qualities):
    path, expected = with_two_sample_entries(tmp_path, qualities)
    for index in (50, 5, 71, 36, 35, 50):  # from the second on, the container is a kept one
        repairs = []
        frames = safe.fetch_frames(path, [index / FPS], on_repair=repairs.append)
        assert not repairs and torch.equal(frames.data[0], expected[index].byte()), index
    assert torch.equal((loaded := load(path, 8)).frames, expected[loaded.indices])


@pytest.mark.parametrize("size_changes", [False, True])
def test_a_file_rewritten_while_it_is_read(clip, tmp_path, monkeypatch, size_changes):
    (path := tmp_path / "a.mp4").write_bytes(data := clip("h264"))
    os.utime(path, (0, 0))
    other = clip("h264", seed=1) if size_changes else data[:-2000] + data[-2000:][::-1]
    convert = Converter.pixels

    def rewriting(self, frame):
        with path.open("r+b") as file:
            file.write(other)
        return convert(self, frame)

    monkeypatch.setattr(Converter, "pixels", rewriting)
    with pytest.raises(safe.DecodeError, match="rewritten while it was being read"):
        load(path, 8, max_damage=1)


@pytest.mark.parametrize(
    ("delays_ms", "shown_ms"),
    [([10] * 6, [100] * 6), ([10, 20, 0, 50, 10, 200], [100, 20, 100, 50, 100, 200])],
)
def test_short_gif_delays_count_as_in_browsers(tmp_path, delays_ms, shown_ms):
    first, *rest = (Image.new("L", (56, 56), 40 * index) for index in range(6))
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=rest, duration=delays_ms)
    with safe.open_video(path) as opened:
        assert opened.fps == pytest.approx(6000 / sum(shown_ms))
        assert list(opened.seconds) == pytest.approx(np.cumsum([0, *shown_ms[:-1]]) / 1000)
        assert opened.read([5, 2]).data[:, 0, 0, 0].tolist() == [200, 80]


def test_a_matroska_block_that_has_lost_bytes_does_not_hide_the_hole(tmp_path):
    data = footage.wrap(footage.film(tmp_path / "source.mp4", "av1", 72, gop=12), "mkv")
    with av.open(io.BytesIO(data)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    (start, size), next_keyframe = packets[0], packets[24][0]
    cluster = data.rfind(b"\x1f\x43\xb6\x75", 0, next_keyframe)
    assert next_keyframe - cluster < 64
    # What is left of the first block's stated size now takes in the start of that cluster.
    with safe.open_video(footage.dropped(data, start + size // 5, cluster - size // 4)) as opened:
        assert (opened.num_frames, opened.fps) == (72, 25)

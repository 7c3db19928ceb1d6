"""Valid files that look damaged or mislead, each beside the damage that must still be found."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

import qwen_vl_safe as safe
from tests.support import footage
from tests.support.barcode import codes_of
from tests.support.calls import video
from tests.support.encoding import FPS, add_audio, encode
from tests.support.splicing import SIZE, encoded, front_to_back, joined, write

CLUSTER = bytes.fromhex("1f43b675")


def assert_whole(source, expected):
    repairs, options = [], safe.Options(max_damage=0, backends=("pyav",))
    with safe.open_video(source, options=options, on_repair=repairs.append) as opened:
        assert opened.num_frames == len(expected)
        assert np.array_equal(opened.read(range(len(expected))).data, expected)
    assert not repairs


def kinds_of_repair(source):
    repairs, options = [], safe.Options(max_damage=1, backends=("pyav",))
    with safe.open_video(source, options=options, on_repair=repairs.append) as opened:
        opened.read(range(opened.num_frames))
    return {repair.kind for repair in repairs}


def positions(data):
    with av.open(io.BytesIO(data)) as container:
        return [(p.pos, p.size) for p in container.demux(video=0) if p.size]


def with_pauses(path, **mux):
    """A variable rate: the last frame before each keyframe stays for six frames' time."""
    packets = encoded("h264", 48, gop=12)
    paused = [p._replace(pts=(t := p.pts + p.pts // 12 * 5), dts=t) for p in packets]
    return write(path, "h264", paused, **mux).read_bytes()


@pytest.mark.parametrize("element", ["ec", "1254c367"], ids=["void", "tags"])
def test_other_elements_between_clusters(tmp_path, element):
    data = with_pauses(tmp_path / "a.mkv", live="1", cluster_time_limit="400")
    void = b"\xec\x41\x2c" + bytes(300)
    extra = void if element == "ec" else bytes.fromhex(element) + b"\x41\x2f" + void
    padded = data.replace(CLUSTER, extra + CLUSTER)
    assert padded.count(extra) >= 4
    assert_whole(padded, front_to_back(data))

    at = positions(padded)[20][0]  # a block of a track that does not exist ends its cluster
    assert kinds_of_repair(padded[:at] + b"\x8f" + padded[at + 1 :]) == {"frames_replaced"}


def test_cue_points_in_an_flv(tmp_path):
    data = padded = with_pauses(tmp_path / "a.flv", flvflags="no_duration_filesize")
    script = b"\2\0\x0aonCuePoint\2\0\xc8" + b"x" * 200
    tag = struct.pack(">I7x", 18 << 24 | len(script)) + script + struct.pack(">I", 11 + len(script))
    for at, _ in positions(data)[:0:-1][11::12]:
        padded = padded[:at] + tag + padded[at:]
    assert_whole(padded, front_to_back(data))


def with_user_data(codec, packet, payload):
    header = {"h264": b"\x06", "hevc": b"\x4e\x01"}[codec]
    message = b"\0\0\0\1" + header + bytes([5, 16 + len(payload)]) + b"u" * 16 + payload + b"\x80"
    slice_at = packet.data.rindex(b"\0\0\1")
    return packet._replace(data=packet.data[:slice_at] + message + packet.data[slice_at:])


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_unescaped_zeros_in_user_data(tmp_path, codec, container):
    packets = [with_user_data(codec, each, bytes(60) + b"end") for each in encoded(codec)]
    path = write(tmp_path / f"a.{container}", codec, packets)
    assert bytes(60) + b"end" in path.read_bytes()
    assert_whole(path, front_to_back(write(tmp_path / "plain.mp4", codec, encoded(codec))))

    data = packets[4].data  # zeros that run on from there, over the start of the picture
    start = data.index(b"end")
    packets[4] = packets[4]._replace(data=footage.zeroed(data, start, start + 20))
    if container == "ts":  # the other muxers would write a length that fits the damage
        assert kinds_of_repair(write(tmp_path / "b.ts", codec, packets)) == {"frames_replaced"}


@pytest.mark.parametrize(
    ("before", "after"), [(b"", bytes(16)), (b"", bytes(range(60, 76))), (bytes(4), b"")]
)
def test_longer_transport_packets(tmp_path, before, after):
    plain = with_pauses(tmp_path / "a.ts")
    data = b"".join(before + plain[at : at + 188] + after for at in range(0, len(plain), 188))
    assert_whole(data, front_to_back(plain))
    assert kinds_of_repair(data[:-100]) == {"truncated"}


def write_with_silence(path, codec, has_sound):
    """MPEG video has a constant rate, which it keeps by stuffing."""
    encoder = av.CodecContext.create(codec, "w")
    (encoder.width, encoder.height), encoder.time_base = SIZE, Fraction(1, FPS)
    encoder.pix_fmt = "rgb24" if codec == "qtrle" else "yuv420p"
    if codec.startswith("mpeg"):
        encoder.options = {"b": "2M", "minrate": "2M", "maxrate": "2M", "bufsize": "400k"}
    encoder.open()
    with av.open(str(path), "w", container_options={"movflags": "faststart"}) as out:
        # PyAV will not put Ut Video in a MOV, so that goes in under another's tag.
        stream = out.add_stream("qtrle" if codec == "utvideo" else codec, rate=FPS)
        (stream.width, stream.height) = SIZE
        stream.pix_fmt = "yuv420p" if codec.startswith("mpeg") else "rgb24"
        stream.codec_context.extradata = encoder.extradata
        sound = out.add_stream("pcm_s16le", rate=8000, layout="mono") if has_sound else None
        frames = [av.VideoFrame.from_ndarray(each, "rgb24") for each in footage.scene(20, SIZE)]
        for packet in [each for frame in [*frames, None] for each in encoder.encode(frame)]:
            packet.stream = stream
            out.mux(packet)
        for index in range(24 if has_sound else 0):
            zeros = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.int16), layout="mono")
            zeros.sample_rate, zeros.pts = 8000, 320 * index
            out.mux(sound.encode(zeros))
    return path.read_bytes().replace(b"rle ", b"ULY0", codec == "utvideo")


@pytest.mark.parametrize(
    ("name", "codec", "has_sound"),
    [
        ("stuffed.mp4", "mpeg2video", False),
        ("stuffed.mov", "mpeg1video", True),
        ("silent.mov", "utvideo", True),
        ("silent.mov", "qtrle", True),
    ],
)
def test_a_file_that_rightly_ends_in_zeros(tmp_path, name, codec, has_sound):
    data = write_with_silence(tmp_path / name, codec, has_sound)
    assert data.endswith(bytes(512))
    assert_whole(data, front_to_back(data))

    for start, size in positions(data)[-2:]:  # a download that stopped in one of the last frames
        written = start + len(data[start : start + size].rstrip(b"\0")) // 2
        assert kinds_of_repair(footage.zeroed(data, written, len(data)))


def test_padding_in_another_codec(tmp_path):
    packets = [p._replace(data=p.data + bytes(900)) for p in encoded("mpeg4")]
    data = write(tmp_path / "a.mp4", "mpeg4", packets, movflags="faststart").read_bytes()
    assert data.endswith(bytes(512))
    assert_whole(data, front_to_back(data))


@pytest.mark.parametrize("order", ["aab", "baa", "aaab", "baac", "ababc"])
def test_a_recording_that_is_joined_twice(tmp_path, order):
    parts = {
        name: write(tmp_path / f"{name}.ts", "h264", encoded("h264", count, seed=count))
        for name, count in {"a": 24, "b": 16, "c": 12}.items()
    }
    data = b"".join(parts[name].read_bytes() for name in order)
    assert_whole(data, np.concatenate([front_to_back(parts[name]) for name in order]))


def test_a_download_that_broke_twice_at_one_place(tmp_path):
    data = write(tmp_path / "a.ts", "h264", encoded("h264", 24, seed=24)).read_bytes()
    for end in (positions(data)[12][0], positions(data)[-1][0] + 100):
        loaded = video(data[:end] * 2 + data)
        assert loaded.kinds == ["truncated"] and loaded.metadata["total_num_frames"] == 24


@pytest.fixture(scope="module", params=["mp4", "mkv", "ts"])
def late_picture(tmp_path_factory, request):
    """Sound from 0 s, and four seconds of picture from 2 s."""
    folder = tmp_path_factory.mktemp("late")
    encode(folder / "picture.mp4", range(100), params="bframes=0")
    with (
        av.open(str(folder / "picture.mp4")) as source,
        av.open(str(path := folder / f"late.{request.param}"), "w") as out,
    ):
        stream = out.add_stream_from_template(picture := source.streams.video[0])
        sound = out.add_stream("aac", rate=16000, layout="mono")
        for packet in [each for each in source.demux(picture) if each.size]:
            packet.pts = packet.dts = packet.pts + round(2 / picture.time_base)
            packet.stream = stream
            out.mux(packet)
        add_audio(out, sound, 6)
    return path


def test_a_late_picture_by_index_gives_upstreams_frames(late_picture):
    assert video(late_picture).indices[-1] == 99
    loaded = video(late_picture, {"sample_by": "index"}, video_start=2, video_end=3)
    assert codes_of(loaded.frames[[0, -1]]) == [50, 75]


@pytest.mark.parametrize("options", [{}, {"sample_by": "time"}])
def test_a_late_picture_as_a_player_shows_it(late_picture, options, caplog):
    def ends(**keys):
        loaded = video(late_picture, options, **keys)
        assert codes_of(loaded.frames) == loaded.indices
        return loaded.indices[0], loaded.indices[-1]

    # Outside MP4, a player starts with the 64 ms that the sound's encoder puts in front.
    early = 0 if late_picture.suffix == ".mp4" else 2
    assert ends(video_start=4, video_end=5) == pytest.approx((50, 75), abs=early)
    assert ends(video_start=1, video_end=3) == pytest.approx((0, 25), abs=early)
    assert ends(video_start=5) == pytest.approx((75, 99), abs=early) and not caplog.records
    for keys in ({"video_end": 1.5}, {"video_start": 6.5}):
        with pytest.raises(safe.EmptyVideoError, match="the picture lasts from 2"):
            ends(**keys)


@pytest.mark.parametrize(("name", "shown_ms"), [("a.mov", 40), ("a.mp4", 300)])
def test_a_last_frame_that_outlasts_its_track(tmp_path, name, shown_ms):
    """It is stored with a second's duration, of which the edit list keeps a part."""
    encode(tmp_path / "source.mp4", range(20), params="bframes=0")
    with av.open(str(tmp_path / "source.mp4")) as source, av.open(str(tmp_path / name), "w") as out:
        stream = out.add_stream_from_template(picture := source.streams.video[0])
        packets = [each for each in source.demux(picture) if each.size]
        packets[-1].duration = round(1 / picture.time_base)
        for packet in packets:
            packet.stream = stream
            out.mux(packet)
    data, duration = bytearray((tmp_path / name).read_bytes()), Fraction(760 + shown_ms, 1000)
    assert video(bytes(data)).metadata["fps"] == pytest.approx(20 / 1.76)
    (scale,) = struct.unpack_from(">I", data, data.rindex(b"mvhd") + 16)
    struct.pack_into(">I", data, data.rindex(b"elst") + 12, round(duration * scale))
    assert video(bytes(data)).metadata["fps"] == pytest.approx(float(20 / duration))


@pytest.mark.parametrize(
    ("codec", "container", "gop", "b_frames", "swapped"),
    [
        ("hevc", "mp4", 96, 1, [5]),
        ("h264", "mkv", 16, 0, [73]),
        ("h264", "mp4", 16, 2, range(5, 96, 16)),
        ("hevc", "mp4", 16, 3, range(5, 96, 16)),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_timestamps_out_of_order_cost_one_decode(
    tmp_path, decoded, codec, container, gop, b_frames, swapped, threads
):
    swaps = {n: n + 1 for n in swapped} | {n + 1: n for n in swapped}
    packets = encoded(codec, 96, gop, b_frames)
    packets = [p._replace(pts=swaps.get(p.pts, p.pts), dts=p.dts - 2) for p in packets]
    path = write(tmp_path / f"a.{container}", codec, packets)
    wanted = sorted({*range(0, 96, 7), *swaps})
    with safe.open_video(path, options=safe.Options(threads=threads, max_damage=0)) as opened:
        assert np.array_equal(opened.read(wanted).data, front_to_back(path)[wanted])
    assert len(decoded) <= 96 * (1.25 if threads == 1 else 1.5)


def test_a_misdated_frame_that_is_asked_for_alone(tmp_path):
    packets = [p._replace(pts={5: 6, 6: 5}.get(p.pts, p.pts)) for p in encoded("hevc", gop=12)]
    path = write(tmp_path / "a.mp4", "hevc", packets)
    with safe.open_video(path) as opened:
        assert np.array_equal(opened.read([6]).data, front_to_back(path)[[6]])


@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_a_looped_clip_costs_one_decode(tmp_path, decoded, container):
    path = write(tmp_path / f"a.{container}", "h264", joined([encoded("h264", gop=12)] * 10))
    loaded = video(path, nframes=60)
    assert not loaded.repairs and len(decoded) <= loaded.metadata["total_num_frames"] == 120

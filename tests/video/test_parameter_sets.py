"""A seek gives the frames of a front-to-back decode, though it skips what the decoder needs."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen_vl_safe as safe
from qwen_vl_safe._formats.parameter_sets import ParameterHistory
from tests.support.server import stored
from tests.support.splicing import (
    encoded,
    front_to_back,
    joined,
    split_parameters,
    without_repeats,
    write,
)

# With another's parameters, most of these decode without an error, into the wrong pixels.
SETTINGS = {
    "h264": ["cabac=0:qp=20", "cabac=0:qp=34", "cabac=1:qp=27:sps-id=3"],
    "hevc": ["open-gop=0", "open-gop=0:cbqpoffs=9:crqpoffs=-9", "open-gop=0:signhide=1:sao=1"],
    "mpeg4": ["", "mpeg_quant=1", ""],
    "mpeg2video": [16, 40, 90],
}
CONTAINERS = {
    "h264": ["mp4", "mkv", "ts", "flv"],
    "hevc": ["mp4", "mkv", "ts"],
    "mpeg4": ["mp4", "mkv"],
    "mpeg2video": ["mov", "ts"],
}


def part(codec, variant, b_frames=0):
    setting = SETTINGS[codec][variant]
    if codec != "mpeg2video":
        return encoded(codec, b_frames=b_frames, settings=setting, seed=variant)

    def with_matrix(data):  # the header's last bit says that a quantiser matrix follows
        return data[:11] + bytes([data[11] | 1, *[setting] * 64]) + data[12:]

    packets = encoded(codec, seed=variant)
    return [p._replace(data=with_matrix(p.data)) if p.is_keyframe else p for p in packets]


def changing(path, codec, variants, b_frames=0, also_in_first=True):
    packets = joined(part(codec, variant, b_frames) for variant in variants)
    return write(path, codec, without_repeats(codec, packets, also_in_first), like=packets)


def assert_reads_right(source, expected, reads, threads=1):
    options, repairs = safe.Options(threads=threads, backends=("pyav",)), []
    with safe.open_video(source, options=options, on_repair=repairs.append) as opened:
        assert opened.num_frames == len(expected)
        for indices in reads:
            assert np.array_equal(opened.read(indices).data, expected[indices]), indices
    assert not repairs


@settings(max_examples=40)
@given(st.data())
def test_frames_depend_neither_on_threads_nor_on_other_frames(tmp_path_factory, data):
    codec = data.draw(st.sampled_from(["h264", "h264", *SETTINGS]))
    container = data.draw(st.sampled_from(CONTAINERS[codec]))
    path = changing(
        tmp_path_factory.mktemp("changing") / f"a.{container}",
        codec,
        variants=data.draw(st.lists(st.integers(0, 2), min_size=2, max_size=4)),
        b_frames=data.draw(st.sampled_from([0, 2])) if codec in ("h264", "hevc") else 0,
        also_in_first=container == "ts" or codec == "mpeg2video" or data.draw(st.booleans()),
    )
    expected = front_to_back(path)
    some_frames = st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=6)
    reads = data.draw(st.lists(some_frames, min_size=2, max_size=4))
    for threads in (1, data.draw(st.integers(2, 5))):
        assert_reads_right(path, expected, reads, threads)


@pytest.mark.parametrize(
    ("codec", "container"), [(codec, each) for codec in CONTAINERS for each in CONTAINERS[codec]]
)
def test_a_change_that_is_not_repeated(tmp_path, codec, container):
    path = changing(tmp_path / f"a.{container}", codec, [0, 1])
    parts = [write(tmp_path / f"{n}.{container}", codec, part(codec, n)) for n in (0, 1)]
    expected = np.concatenate([front_to_back(each) for each in parts])
    assert_reads_right(path, expected, [[22], [5], [13], [1], [6, 17]])


@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_a_change_between_keyframes(tmp_path, container):
    """The second part's sets have an ID of their own, so they can be sent early."""
    packets = without_repeats("h264", joined([part("h264", 0), part("h264", 2)]))
    sets, rest = split_parameters("h264", packets[12].data)
    packets[6] = packets[6]._replace(data=sets + packets[6].data)
    packets[12] = packets[12]._replace(data=rest)
    path = write(tmp_path / f"a.{container}", "h264", packets)
    assert_reads_right(path, front_to_back(path), [[21], [12], [9]])


@pytest.mark.parametrize(("container", "versions"), [("mp4", [138]), ("mkv", [164, 148, 164])])
def test_the_version_of_an_old_x264(tmp_path, container, versions):
    """FFmpeg predicts lossless blocks otherwise for x264 before 151, whatever wrote the pixels."""
    lossless = encoded("h264", settings="qp=0:partitions=i8x8:8x8dct=1")

    def written_by(version):
        data = re.sub(rb"core \d{3}", b"core %d" % version, lossless[0].data)
        return [lossless[0]._replace(data=data), *lossless[1:]]

    path = write(tmp_path / f"a.{container}", "h264", joined(map(written_by, versions)))
    expected = front_to_back(path)
    as_new = front_to_back(write(tmp_path / "new.mp4", "h264", lossless))
    assert not np.array_equal(expected[12 * versions.index(min(versions)) :][8:12], as_new[8:])
    assert_reads_right(path, expected, [[n] for n in range(len(expected) - 2, 0, -6)])


@pytest.mark.parametrize("filler_bytes", [0, 800_000], ids=["small", "large"])
def test_a_remote_file_whose_parameters_change(tmp_path, server, filler_bytes):
    packets = joined([part("h264", 0)] * 6 + [part("h264", 1)] * 6)
    packets = without_repeats("h264", packets, also_in_first=filler_bytes > 0)
    filler = b"\0\0\0\1\x0c" + b"\xff" * filler_bytes + b"\x80"
    for number in range(50, 94, 4):
        packets[number] = packets[number]._replace(data=packets[number].data + filler)
    path = write(tmp_path / "a.mp4", "h264", packets, part("h264", 0), movflags="faststart")
    assert_reads_right(
        server.url("/a.mp4", stored(path.read_bytes())), front_to_back(path), [[130]]
    )
    assert not filler_bytes or server.bytes_sent < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("codec", "settings"), [("h264", "sps-id=5"), ("hevc", ""), ("hevc", "temporal-layers=2")]
)
def test_repeated_parameters_need_no_preamble(codec, settings):
    packets = encoded(codec, b_frames=2, settings=settings)
    history = ParameterHistory(codec, packets[0].data)
    has_sets = [history.see(n, p.data, p.is_keyframe) for n, p in enumerate(packets)]
    assert has_sets == [p.is_keyframe for p in packets] and not history.preambles()


def test_the_shared_examples(public_media):
    for name in ("parameter_change.mp4", "old_x264_lossless.mp4", "sei_zeros.mp4", "void.mkv"):
        path = public_media / "faults" / name
        for threads in (1, 3):
            assert_reads_right(path, front_to_back(path), [[125], [40, 95], [3]], threads)

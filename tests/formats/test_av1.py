"""Leaving AV1 frames out saves decoding and changes no pixel."""

import shutil
import subprocess

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._formats.av1 import Pruner
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._video.pyav import decode
from qwen_vl_safe._video.pyav.decode import prune
from qwen_vl_safe._video.pyav.reader import PyAVReader
from qwen_vl_safe._video.pyav.versions import ONE_THREAD
from tests.support.calls import forbid

FRAMES = 70


def write(path, parameters="enable-overlays=0"):
    options = {"preset": "10", "g": "48", "svtav1-params": parameters}
    synthetic.encode(path, synthetic.footage(Size(96, 128), FRAMES), 25, "libsvtav1", options)
    return path


def packets_of(path):
    with av.open(str(path)) as container:
        return [packet for packet in container.demux(video=0) if packet.size]


def left_out(path):
    pruner = Pruner()
    return [n for n, each in enumerate(packets_of(path)) if prune(pruner, each, True) is not each]


def assert_like_a_full_decode(path):
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(path)) as container:
        every = [
            converter.reformat(frame, format="rgb24", **ONE_THREAD).to_ndarray()
            for frame in container.decode(video=0)
        ]
    right = torch.from_numpy(np.stack(every)).permute(0, 3, 1, 2)
    for step, threads in ((3, 1), (7, 4), (23, 1), (FRAMES - 1, 2)):
        indices = list(range(0, FRAMES, step))
        times, options = [index / 25 for index in indices], safe.Options(threads=threads)
        loaded = safe.fetch_frames(path, times, options=options)
        assert torch.equal(loaded.data, right[indices])


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write(tmp_path_factory.mktemp("av1") / "clip.mp4")


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "parameters", ["hierarchical-levels=5", "hierarchical-levels=2:scm=1", "film-grain=12"]
)
def test_a_third_or_more_is_left_out(tmp_path, parameters, suffix):
    path = write(tmp_path / f"clip.{suffix}", parameters)
    assert len(left_out(path)) > FRAMES / 3
    assert_like_a_full_decode(path)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="PyAV bundles only one AV1 encoder")
@pytest.mark.parametrize(
    "arguments",
    [
        "libaom-av1 -cpu-used 8",
        "libaom-av1 -cpu-used 8 -aom-params num-tile-groups=2:tile-columns=1:timing-info=constant",
        "libaom-av1 -cpu-used 8 -aom-params enable-order-hint=0",
        "libaom-av1 -cpu-used 8 -error-resilience default",
        "librav1e -speed 10",
    ],
)
def test_other_encoders(tmp_path, clip, arguments):
    codec = arguments.split()[0]
    if codec not in subprocess.getoutput("ffmpeg -encoders"):
        pytest.skip(f"this FFmpeg has no {codec}")
    command = ["ffmpeg", "-v", "error", "-i", clip, "-c:v", *arguments.split()]
    subprocess.run([*command, path := tmp_path / "other.mp4"], check=True)
    assert_like_a_full_decode(path)


def test_the_decoder_is_spared_and_no_run_is_repeated(clip, monkeypatch):
    given_out = []

    def watched(*arguments):
        given_out.append(prune(*arguments))
        return given_out[-1]

    monkeypatch.setattr(decode, "prune", watched)
    forbid(monkeypatch, PyAVReader, "_read_carefully")
    safe.fetch_frames(clip, [47 / 25])
    assert len(given_out) == 48 and given_out.count(None) >= 8


def test_zeros_in_a_header_do_not_pass_for_a_frame_that_is_never_stored(clip):
    packets, pruner = packets_of(clip), Pruner()
    prune(pruner, packets[0], False)
    zeroed = av.Packet(bytes([0x32, 20, 0x30]) + bytes(19))  # a shown inter frame
    assert prune(pruner, zeroed, True) is zeroed


@settings(max_examples=300)
@given(st.integers(0, 5), st.integers(0, 24), st.binary(min_size=1, max_size=4), st.booleans())
def test_damaged_headers_raise_nothing_and_spare_wanted_packets(clip, number, at, junk, cut):
    pruner = Pruner()
    for position, packet in enumerate(packets_of(clip)[:8]):
        if position == number:
            data = bytes(packet)
            packet = av.Packet(data[:at] + junk + (b"" if cut else data[at + len(junk) :]))
        assert prune(pruner, packet, False) is packet
        rest = prune(pruner, packet, True)
        assert rest is None or rest.size <= packet.size

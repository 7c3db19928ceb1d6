"""The JPEG kernel gives Pillow's pixels, or declines."""

import io
import random
import re

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from qwen_vl_safe import Options
from qwen_vl_safe._formats.jpeg import END, header
from qwen_vl_safe._image.resize import image_kernel
from qwen_vl_safe._kernels.jpeg import baseline_jpeg, matches_pillow
from tests.kernels.pictures import content, kernels, kinds, size_pairs, sizes
from tests.support.calls import image

pytestmark = pytest.mark.skipif("avx2" not in kernels.instruction_sets(), reason="needs AVX2")

NARROWEST = 5
encoder_settings = st.fixed_dictionaries(
    {
        "quality": st.integers(1, 100),
        "subsampling": st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
        "restart_marker_blocks": st.sampled_from([0, 0, 1, 3, 50]),
    }
)


def saved(pixels, mode="RGB", **settings):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **settings)
    return file.getvalue()


def by_kernel(data, size=None, channels=4):
    width, height = size or Image.open(io.BytesIO(data)).size
    padded = np.full((height + 2, width + 2, channels), 77, np.uint8)
    pixels = padded[1:-1, 1:-1]
    took = (baseline := baseline_jpeg(data)) and baseline.decode_into(pixels)
    rgb, pixels[...] = pixels[..., :3].copy(), 77
    assert (padded == 77).all()
    return rgb if took else None


def is_pillows(pixels, data):
    return np.array_equal(pixels, np.asarray(Image.open(io.BytesIO(data))))


@settings(max_examples=300)
@given(sizes, kinds, encoder_settings, st.sampled_from([3, 4]))
def test_sizes_and_settings(size, kind, chosen, channels):
    data = saved(content(kind, *size), **chosen)
    pixels = by_kernel(data, channels=channels)
    assert is_pillows(pixels, data) if size.width >= NARROWEST else pixels is None


@settings(max_examples=300)
@given(size_pairs(), kinds, encoder_settings)
def test_decoding_and_resizing_in_one_pass(pair, kind, chosen):
    source, target = pair
    data = saved(content(kind, *source), **chosen)
    down_first = image_kernel(Options(kernels=True)).down_first(source, target)
    pixels = np.empty((*target, 4), np.uint8)
    took = baseline_jpeg(data).resize_into(pixels, down_first)
    assert took == (source.width >= NARROWEST)
    assert not took or np.array_equal(
        pixels[..., :3], Image.open(io.BytesIO(data)).resize(target[::-1])
    )
    assert not baseline_jpeg(data[:-4] + END).resize_into(pixels, down_first)


@pytest.mark.parametrize("kind", ["noise", "extremes", "ramps", "stripes"])
def test_tables_fitted_to_the_picture(kind):
    data = saved(content(kind, 90, 123), optimize=True)
    assert is_pillows(by_kernel(data), data)


def test_every_pair_of_chroma_values():
    cb, cr = np.indices((256, 256), np.uint8).repeat(8, 1).repeat(8, 2)
    planes = [Image.fromarray(each) for each in (cb ^ cr, cb, cr)]
    Image.merge("YCbCr", planes).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    assert is_pillows(by_kernel(file.getvalue()), file.getvalue())


def test_another_encoder():
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = 90, 124, "yuvj420p", 1
    frame = av.VideoFrame.from_ndarray(content("ramps", 90, 124), "rgb24")
    data = bytes(encoder.encode(frame)[0])
    assert is_pillows(by_kernel(data), data)


def test_other_projects_files(public_media):
    taken = 0
    for path in public_media.rglob("*.jp*g"):
        data = path.read_bytes()
        if header(data) and (pixels := by_kernel(data)) is not None:
            assert is_pillows(pixels, data), path
            taken += 1
    assert taken


@pytest.mark.parametrize(
    "unusual",
    [
        {"progressive": True},
        {"mode": "L"},
        {"mode": "CMYK"},
        {"qtables": [[300] * 64] * 2},
    ],
)
def test_other_kinds_are_declined(unusual):
    assert by_kernel(saved(content("ramps", 40, 50), **unusual)) is None


def test_adobes_marker_decides_the_colours():
    data = saved(content("ramps", 40, 50))
    without_jfif = data[header(data)[0][3] :]
    rgb, ycc = (b"\xff\xd8\xff\xee\0\x0eAdobe\0d\0\0\0\0%c" % n + without_jfif for n in (0, 1))
    assert by_kernel(rgb) is None
    assert is_pillows(by_kernel(ycc), ycc)


@pytest.mark.parametrize("interval", [0, 2])
def test_bytes_left_over_are_declined_unless_they_are_few_or_padding(interval):
    data = saved(content("noise", 20, 40), restart_marker_blocks=interval)
    for marker in re.finditer(rb"\xff[\xd0-\xd7\xd9]", data):
        before, after = data[: marker.start()], data[marker.start() :]
        assert by_kernel(before + bytes(range(1, 12)) + after) is None
        for harmless in (bytes(range(1, 9)), bytes(99), b"\xff" * 99):
            assert is_pillows(by_kernel(before + harmless + after), data)


def test_a_cut_anywhere_is_declined():
    data = saved(content("noise", 20, 30), restart_marker_blocks=1)
    for end in range(len(data) - 2):
        assert by_kernel(data[:end], (30, 20)) is None
        assert by_kernel(data[:end] + END, (30, 20)) is None


def damaged_files(count, seed):
    chance = random.Random(seed)
    for _ in range(count // 20):
        height, width = chance.randint(1, 40), chance.randint(NARROWEST, 40)
        original = saved(
            content(chance.choice(["noise", "extremes", "ramps"]), height, width),
            quality=chance.randint(1, 100),
            subsampling=chance.randrange(3),
            optimize=chance.random() < 0.5,
            restart_marker_blocks=chance.choice([0, 0, 2]),
        )
        for _ in range(20):
            data = bytearray(original)
            for _ in range(chance.choice([1, 1, 2, 8])):
                at, length = chance.randrange(2, len(data)), chance.choice([1, 1, 1, 0, 3])
                data[at : at + length] = chance.randbytes(chance.choice([length, length, 1, 0]))
            yield bytes(data), (width, height)


def test_damage_is_declined_or_decoded_as_pillow_does():
    taken = 0
    for data, size in damaged_files(6000, seed=0):
        if (pixels := by_kernel(data, size)) is not None:
            try:
                Image.open(io.BytesIO(data))
            except OSError:  # the kernel is only given files that Pillow has opened
                continue
            assert is_pillows(pixels, data)
            taken += 1
    assert 500 < taken < 5000


def test_loading_uses_it_unless_the_kernels_are_off(monkeypatch):
    assert matches_pillow()
    data, results, decode = saved(content("ramps", 90, 123)), [], kernels.decode_jpeg
    monkeypatch.setattr(
        kernels, "decode_jpeg", lambda *a: results.append(decode(*a)) or results[-1]
    )
    assert image(data, {})[0] == image(data, {"kernels": False})[0]
    assert results == [True]


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ({"start": -1}, "outside"),
        ({"start": 1 << 40}, "outside"),
        ({"size": (0, 30)}, "out of range"),
        ({"size": (20, 1 << 40)}, "out of range"),
        ({"luma": [b"", b"", b""]}, "tuple"),
        ({"cb": (bytearray(64), b"", b"")}, "bytes"),
        ({"sampling": (1, 2)}, "sampling"),
        ({"sampling": (4, 1)}, "sampling"),
        ({"sampling": (0, 0)}, "sampling"),
        ({"restart_interval": -1}, "negative"),
    ],
)
def test_bad_arguments(spoilt, message):
    data = saved(content("ramps", 20, 30))
    scan = baseline_jpeg(data).scan._replace(**spoilt)
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.decode_jpeg(data, *scan, np.empty((20, 30, 4), np.uint8), False)


def test_a_target_that_does_not_fit():
    data = saved(content("ramps", 20, 30))
    scan = baseline_jpeg(data).scan
    rgbx = np.empty((20, 30, 4), np.uint8)
    assert not kernels.decode_jpeg(data, *scan._replace(size=(200, 300)), rgbx, False)
    for target in (rgbx[..., :3], rgbx.astype(np.float32), np.empty((21, 30, 3), np.uint8)):
        with pytest.raises(ValueError, match="RGBX"):
            kernels.decode_jpeg(data, *scan, target, False)

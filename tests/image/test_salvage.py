"""Cut and overwritten JPEGs and PNGs."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import qwen_vl_safe as safe
from tests.support import footage
from tests.support.calls import image

WHOLE = ("baseline.jpg", "progressive.jpg", "plain.png")
UNSCALED = {"size_factor": 1}


def load(data, **options):
    repairs = []
    loaded = safe.fetch_image(
        {"image": data, "max_pixels": 1e6},
        options=safe.Options(**options),
        on_repair=repairs.append,
        **UNSCALED,
    )
    return np.asarray(loaded, float), repairs


@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("program_allows_truncation", [False, True])
def test_from_every_source_form(images, server, monkeypatch, whole, program_allows_truncation):
    from tests.support.server import reply

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", program_allows_truncation)
    path, data = images(f"cut_half_{whole}"), images.bytes(f"cut_half_{whole}")
    text = base64.b64encode(data).decode()
    sources = [
        path,
        f"file://{path}",
        data,
        io.BytesIO(data),
        Image.open(path),
        text,
        f"data:image/x;base64,{text}",
        server.url("/a", reply(body=data)),
    ]
    results = [image(source) for source in sources]
    assert len({loaded.tobytes() for loaded, _ in results}) == 1
    assert all(
        [r.kind for r in repairs] == ["truncated"] and 0.2 < repairs[0].lost < 0.7
        for _, repairs in results
    )
    assert ImageFile.LOAD_TRUNCATED_IMAGES is program_allows_truncation


@pytest.mark.parametrize("whole", WHOLE)
def test_a_few_missing_bytes_lose_little(images, whole):
    original, _ = load(images(whole))
    for cut in (2, 17):
        pixels, (repair,) = load(images(f"cut_{cut}_{whole}"))
        assert repair.lost < 0.1 and np.array_equal(pixels[:200], original[:200])
        with pytest.raises(safe.DecodeError, match="max_damage is 0"):
            load(images(f"cut_{cut}_{whole}"), max_damage=0)


@settings(max_examples=300)
@given(st.sampled_from([*WHOLE, "restarts"]), st.floats(0, 0.999), st.booleans())
def test_any_cut_keeps_the_rows_it_claims(images, whole, share, zero_filled):
    if whole == "restarts":
        Image.open(images("plain.png")).save(
            buffer := io.BytesIO(), "JPEG", restart_marker_blocks=3
        )
    data = buffer.getvalue() if whole == "restarts" else images.bytes(whole)
    cut = data[: int(len(data) * share)]
    try:
        pixels, (repair,) = load(cut.ljust(len(data) * zero_filled, b"\0"), max_damage=1)
    except safe.DecodeError:
        assert share < 0.15
        return
    original, _ = load(data)
    kept = round(240 * (1 - repair.lost))
    if whole != "progressive.jpg":
        assert np.array_equal(pixels[: max(0, kept - 1)], original[: max(0, kept - 1)])
        assert (pixels[kept:] == 128).all()
    elif repair.lost <= 0.5:
        assert np.abs(pixels - original).mean() < 25


def test_every_cut_near_a_progressive_scan_boundary_loads(images):
    data = images.bytes("progressive.jpg")
    second_table = data.index(b"\xff\xc4", data.index(b"\xff\xda"))
    for end in range(second_table - 2, data.index(b"\xff\xda", second_table) + 16):
        assert load(data[:end])[1][0].kind == "truncated"


def test_bytes_after_the_end_are_no_damage(images):
    for whole in WHOLE:
        assert not load(images.bytes(whole) + b"trailer\xff\xd8")[1]


def on_a_white_page(**save):
    """Tables that are fitted to it code the margins as long runs of zeros."""
    page = Image.new("RGB", (1568, 1568), "white")
    page.paste(Image.fromarray(footage.landscape(240, 240)), (96, 320))
    page.save(buffer := io.BytesIO(), "JPEG", quality=90, **save)
    return buffer.getvalue()


@pytest.mark.parametrize("length", [40, 32 << 10])
@pytest.mark.parametrize("save", [{}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_a_zeroed_jpeg_keeps_the_rows_before_the_zeros(save, length):
    data = footage.photograph((560, 448), quality=92, **save)
    start = len(data) // 2
    pixels, (repair,) = load(footage.zeroed(data, start, start + length))
    kept = round(448 * (1 - repair.lost))
    assert repair.lost == pytest.approx(0.5, abs=0.06) and (pixels[kept:] == 128).all()
    assert np.array_equal(pixels[: kept - 1], load(data)[0][: kept - 1])


@pytest.mark.parametrize("save", [{"optimize": True}, {"progressive": True}])
def test_zeros_that_code_a_flat_area_are_told_from_damage(save):
    data = on_a_white_page(**save)
    assert bytes(512) in data and not load(data)[1]
    start = len(data) // 2
    with pytest.raises(safe.DecodeError, match="corrupt"):
        load(footage.zeroed(data, start, start + 4096), max_damage=0)


def test_zeros_in_metadata_or_as_padding_are_no_damage():
    data = footage.photograph(icc_profile=bytes(3000))
    assert not load(data[:-2] + bytes(700) + data[-2:] + bytes(700) + b"trailer")[1]


def test_a_restarted_download_of_a_jpeg_is_read_from_its_whole_copy():
    data = footage.photograph()
    pixels, (repair,) = load(data[:5000] + data)
    assert repair.lost == 0 and np.array_equal(pixels, load(data)[0])
    assert not load(data * 3)[1]


def test_png_checksums(images):
    data, (original, _) = bytearray(images.bytes("plain.png")), load(images("plain.png"))
    data[-13] ^= 1  # the last checksum alone
    assert not load(bytes(data))[1]
    data[-5000] ^= 1
    pixels, (repair,) = load(bytes(data))
    kept = round(240 * (1 - repair.lost))
    assert 0 < kept < 240 and np.array_equal(pixels[:kept], original[:kept])


@pytest.mark.parametrize("share", [0.1, 0.3, 0.8])
def test_interlaced_png_is_filled_from_its_coarser_passes(share):
    ramp = np.add.outer(np.arange(100), np.arange(120)).astype(np.uint8)
    passes = (
        (0, 0, 8, 8),
        (4, 0, 8, 8),
        (0, 4, 4, 8),
        (2, 0, 4, 4),
        (0, 2, 2, 4),
        (1, 0, 2, 2),
        (0, 1, 1, 2),
    )
    raw = b"".join(b"\0" + row.tobytes() for x, y, dx, dy in passes for row in ramp[y::dy, x::dx])
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 120, 100, 8, 0, 0, 0, 1),
        b"IDAT" + zlib.compress(raw, 0),
    ]
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    pixels, (repair,) = load(data[: int(len(data) * share)])
    assert np.abs(pixels[..., 0] - ramp).max() <= 7 and 0 < repair.lost < 0.5


@pytest.mark.parametrize("format", ["BMP", "GIF", "TIFF"])
def test_other_cut_formats_are_refused_whatever_the_framework_has_set(images, monkeypatch, format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.open(images("plain.png")).save(buffer := io.BytesIO(), format)
    assert not load(buffer.getvalue())[1]
    with pytest.raises(safe.DecodeError):
        load(buffer.getvalue()[: buffer.tell() // 2])

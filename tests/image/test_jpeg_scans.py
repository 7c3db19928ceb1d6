"""JPEGs that reach their end marker, although their scans are damaged."""

import functools
import io
import re

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._formats.jpeg import END, walk
from qwen_vl_safe._image import jpeg_damage
from qwen_vl_safe._kernels.jpeg import matches_pillow
from qwen_vl_safe._request.geometry import Size
from tests.support import footage
from tests.support.calls import forbid, image, video

HEIGHT = 252
KINDS = {
    "baseline": {},
    "4:4:4": {"subsampling": 0, "optimize": True},
    "restarts": {"restart_marker_blocks": 5},
    "progressive": {"progressive": True},
    "progressive with restarts": {"progressive": True, "restart_marker_rows": 2},
    "grey": {"mode": "L"},
    "CMYK": {"mode": "CMYK"},
}
SEQUENTIAL = [kind for kind in KINDS if "progressive" not in kind]
with_and_without_kernels = pytest.mark.parametrize("kernels", [True, False])
needs_the_kernel = pytest.mark.skipif(not matches_pillow(), reason="needs the JPEG kernel")


@functools.cache
def photograph(mode="RGB", size=(336, HEIGHT), **save):
    picture = Image.fromarray(footage.landscape(*size)).convert(mode)
    picture.save(file := io.BytesIO(), "JPEG", **{"quality": 90, **save})
    return file.getvalue()


def load(data, **options):
    loaded, repairs = image(data, options)
    return np.asarray(loaded), repairs


def closed_at(data, share):
    return data[: int(len(data) * share)].rstrip(b"\xff") + END


@with_and_without_kernels
@pytest.mark.parametrize("kind", SEQUENTIAL)
def test_a_scan_that_ends_early_is_like_any_cut(kind, kernels):
    data = photograph(**KINDS[kind])
    pixels, (repair,) = load(closed_at(data, 0.6), kernels=kernels)
    cut_pixels, (cut,) = load(closed_at(data, 0.6)[:-2])
    assert (repair.kind, repair.lost) == ("truncated", cut.lost) and 0.35 < cut.lost < 0.5
    assert "ends early" in repair.detail and np.array_equal(pixels, cut_pixels)
    with pytest.raises(safe.DecodeError, match="ends early.*max_damage is 0.75"):
        load(closed_at(data, 0.15), kernels=kernels)


@pytest.mark.parametrize("share", [0.04, 0.1, 0.5])
def test_a_progressive_file_that_ends_early_is_noticed_by_default(share):
    data = closed_at(photograph(progressive=True), share)
    (repair,), (cut,) = (load(each, max_damage=1)[1] for each in (data, data[:-2]))
    assert repair.lost == cut.lost > 0.2


def test_a_cut_just_before_a_restart_marker():
    data = photograph(restart_marker_rows=1)
    _, (repair,) = load(data[: data.rindex(b"\xff\xd3")] + END)
    assert repair.lost == pytest.approx(1 - 12 * 16 / HEIGHT)


def test_in_a_list_the_lost_rows_come_from_a_neighbour():
    data = photograph()
    loaded = video([data, closed_at(data, 0.5)], min_pixels=336 * HEIGHT)
    assert loaded.kinds == ["truncated"] and "taken from frame 0" in loaded.repairs[0].detail
    assert np.array_equal(loaded.frames[0], loaded.frames[1])


@with_and_without_kernels
@pytest.mark.parametrize("damage", [footage.dropped, footage.repeated])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_verified(kind, damage, kernels):
    data = photograph(**KINDS[kind])
    assert not load(data, max_damage=0, kernels=kernels)[1]
    start = len(data) // 3
    damaged = damage(data, start, start + 700)
    (repair,) = load(damaged, kernels=kernels)[1]
    assert repair.kind == "truncated" and "scan" in repair.detail
    assert video([data, damaged], options={"kernels": kernels}).kinds == ["truncated"]
    with pytest.raises(safe.DecodeError, match="scan.*max_damage is 0"):
        load(damaged, max_damage=0, kernels=kernels)


@pytest.mark.parametrize("kind", ["baseline", "progressive", "grey"])
def test_a_reduced_decode_is_verified(kind):
    picture = synthetic.texture(Size(960, 1200)).convert(KINDS[kind].get("mode", "RGB"))
    picture.save(file := io.BytesIO(), "JPEG", **KINDS[kind])
    data, options = file.getvalue(), {"resize": "fast", "kernels": False}
    assert not image(data, options, max_pixels=56 * 84)[1]
    damaged = footage.repeated(data, len(data) // 2, len(data) // 2 + 700)
    assert image(damaged, options, max_pixels=56 * 84)[1]


def test_a_replaced_to_rgb_gets_a_verified_image(monkeypatch):
    monkeypatch.setattr(safe.vision_process, "to_rgb", lambda picture: picture.convert("RGB"))
    assert load(footage.repeated(photograph(), 9000, 10_000))[1]


def with_junk_in_the_header(data):
    return data.replace(b"\xff\xdb", b"junk\xff\xdb", 1)


def with_an_unknown_jfif_version(data):
    return data.replace(b"JFIF\0\1", b"JFIF\0\3", 1)


def with_zeros_for_the_scans_coefficients(data):  # as Samsung's phones write
    start = walk(data).scans[0].start
    return data[: start - 3] + bytes(3) + data[start:]


@with_and_without_kernels
@pytest.mark.parametrize("kind", ["baseline", "grey"])
@pytest.mark.parametrize(
    "oddity",
    [with_junk_in_the_header, with_an_unknown_jfif_version, with_zeros_for_the_scans_coefficients],
)
def test_a_harmless_warning_is_no_alarm_and_hides_none(oddity, kind, kernels):
    data = photograph(**KINDS[kind])
    with pytest.raises(ValueError):
        simplejpeg.decode_jpeg(oddity(data))
    pixels, repairs = load(oddity(data), kernels=kernels)
    assert not repairs and np.array_equal(pixels, load(data)[0])
    assert load(oddity(footage.dropped(data, 9000, 10_000)), kernels=kernels)[1]


@with_and_without_kernels
def test_bytes_left_over_are_reported_and_the_pixels_kept(kernels):
    data = footage.repeated(photograph(), 9000, 10_000)
    pixels, (repair,) = load(data, kernels=kernels)
    assert (repair.kind, repair.lost) == ("truncated", 0)
    assert re.search("left over.*where the damage starts is unknown", repair.detail)
    assert np.array_equal(pixels, Image.open(io.BytesIO(data)))


def test_a_picture_that_decodes_as_grey_counts_as_lost():
    data = photograph(progressive=True)
    scans = walk(data).scans
    first = data[: scans[0].start + 40].rstrip(b"\xff")
    with pytest.raises(safe.DecodeError, match="lacks bytes.*9.% is lost"):
        load(first + data[scans[0].end : scans[1].start] + END)


@needs_the_kernel
def test_bad_codes_are_reported_where_the_length_is_right():
    data, details = photograph(), []
    for start in range(5000, 5400, 20):
        details += [r.detail for r in load(data[:start] + b"\xff\0" * 4 + data[start + 8 :])[1]]
    assert len(details) == 20 and any("bad codes" in detail for detail in details)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_last_scan_that_falls_back_into_step(threads):
    data = photograph(progressive=True)
    start = len(data) * 5 // 6
    damaged = footage.dropped(data, start, start + 700)
    simplejpeg.decode_jpeg(damaged, strict=True)  # which sees nothing
    (repair,) = load(damaged, threads=threads, kernels=False)[1]
    assert "bad codes" in repair.detail
    with pytest.raises(safe.DecodeError, match="bad codes"):
        load(damaged, threads=threads, max_damage=0)


def test_zeros_in_a_last_scan_that_falls_back_into_step():
    data = photograph(progressive=True)
    for start in range(len(data) * 5 // 6, len(data) - 2000, 1000):
        (repair,) = load(footage.zeroed(data, start, start + 700))[1]
        assert "and detail" in repair.detail


@with_and_without_kernels
@pytest.mark.parametrize("length", [300, 5000])
def test_restart_markers_tell_where_the_damage_starts(length, kernels):
    data = photograph(restart_marker_rows=1)
    start = len(data) // 2
    pixels, (repair,) = load(footage.dropped(data, start, start + length), kernels=kernels)
    kept = round(HEIGHT * (1 - repair.lost))
    assert repair.lost == pytest.approx(0.5, abs=0.1) and (pixels[kept:] == 128).all()
    assert np.array_equal(pixels[: kept - 1], load(data)[0][: kept - 1])


@with_and_without_kernels
@pytest.mark.parametrize("kind", ["baseline", "restarts", "progressive", "grey"])
@pytest.mark.parametrize(
    "ending",
    [b"\x12\x34\x56" + END, bytes(900) + END, b"\xff" * 40 + END, b"\xff\xd3" + END, END + b"more"],
    ids=["spare bytes", "zeros", "fill bytes", "spare marker", "trailer"],
)
def test_what_healthy_files_have_at_their_end(kind, ending, kernels):
    data = photograph(**KINDS[kind])
    pixels, _ = load(data[:-2] + ending, max_damage=0, kernels=kernels)
    assert np.array_equal(pixels, load(data)[0])


@settings(max_examples=120)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from(["RGB", "L", "CMYK"]),
    st.fixed_dictionaries(
        {
            "quality": st.sampled_from([1, 30, 75, 100]),
            "subsampling": st.integers(0, 2),
            "progressive": st.booleans(),
            "restart_marker_blocks": st.sampled_from([0, 0, 1, 7]),
        }
    ),
    st.sampled_from([0, 1, 40]),
)
def test_no_sound_file_is_called_damaged(size, mode, save, contrast):
    noise = np.random.default_rng(0).integers(128 - contrast, 129 + contrast, (*size, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **save)
    load(file.getvalue(), max_damage=0, kernels=False)


def test_a_quantisation_step_of_zero_is_no_damage():
    data = bytearray(photograph(progressive=True))
    data[data.index(b"\xff\xdb") + 68] = 0
    assert not load(bytes(data), max_damage=0)[1]


def test_a_progressive_file_may_leave_out_its_last_scans():
    data = photograph(progressive=True)
    assert not load(data[: walk(data).scans[4].end] + END, max_damage=0)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_file_is_not_examined(kind, monkeypatch):
    forbid(monkeypatch, jpeg_damage, "verify")
    data = photograph(**KINDS[kind])
    assert not load(data)[1] and not load(data[:-2] + b"\xff\xff" + END)[1]


def test_real_damaged_files(public_media):
    with pytest.raises(safe.DecodeError, match="ends early"):
        image(public_media / "faults/ends_early.jpg")
    with pytest.raises(safe.DecodeError, match="scan"):
        image(public_media / "images/pil_hopper_bad_exif.jpg", {"max_damage": 0})

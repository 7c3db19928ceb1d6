"""Whichever decoder takes a JPEG, the pixels are Pillow's."""

import functools
import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, JpegImagePlugin

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._image import jpeg_reduced, libjpeg
from qwen_vl_safe._image.jpeg import Jpeg
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import Size
from tests.support.calls import forbid, image

PHOTO = synthetic.texture(Size(203, 301))


def saved(picture, **settings):
    picture.save(file := io.BytesIO(), **{"format": "JPEG", **settings})
    return file.getvalue()


def outcome(data, **options):
    try:
        loaded, repairs = image(data, options)
    except safe.MediaError as error:
        return type(error), str(error)
    return type(loaded), loaded.mode, loaded.size, loaded.tobytes(), loaded.info, repairs


@pytest.mark.parametrize(
    "settings",
    [
        {"subsampling": 0},
        {"subsampling": 1, "dpi": (72, 72)},
        {"progressive": True},
        {"keep_rgb": True},
        {"restart_marker_rows": 1},
        {"format": "MPO", "save_all": True, "append_images": [PHOTO.rotate(180)]},
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_kinds_of_jpeg(settings, mode, monkeypatch):
    if mode == "CMYK" and "format" in settings:
        pytest.skip("Pillow spoils the header of such an MPO as it writes it")
    data = saved(PHOTO.convert(mode), **settings)
    with monkeypatch.context() as patch:
        patch.setattr(libjpeg, "matches_pillow", lambda: False)
        by_pillow = outcome(data, kernels=False)
    assert libjpeg.matches_pillow() and outcome(data) == by_pillow
    if mode != "CMYK" or not settings.get("subsampling"):  # simplejpeg does not know that layout
        forbid(monkeypatch, JpegImagePlugin.JpegImageFile, "load_read")
    assert outcome(data) == outcome(data, kernels=False) == by_pillow


def flat_lossless(side):
    """A grey lossless JPEG in which each sample is one bit: "the same as its neighbour"."""
    frame = b"\xff\xc3\0\x0b\x08" + side.to_bytes(2, "big") * 2 + b"\1\1\x11\0"
    table = b"\xff\xc4\0\x14\0\1" + bytes(16)
    scan = b"\xff\xda\0\x08\1\1\0\1\0\0"
    return b"\xff\xd8" + frame + table + scan + bytes(side * side // 8) + b"\xff\xd9"


@pytest.mark.parametrize("is_recognised", [True, False])
def test_a_lossless_file_is_never_given_too_little_room(monkeypatch, is_recognised):
    data, size, decode = flat_lossless(640), Size(640, 640), simplejpeg.decode_jpeg
    rooms = []

    def watched(*arguments, buffer, **keywords):
        rooms.append(buffer.size)
        return decode(*arguments, buffer=buffer, **keywords)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    libjpeg.read_scans(data, size)
    if is_recognised:
        with pytest.raises(libjpeg.JpegWarningError, match="lossless"):
            libjpeg.decode_reduced(data, "L", size, Size(80, 80))
    else:
        monkeypatch.setattr(libjpeg, "is_lossless", lambda data: False)
        libjpeg.decode_reduced(data, "L", size, Size(80, 80))
    assert set(rooms) == {640 * 640}


def test_a_libjpeg_with_other_pixels_only_checks(monkeypatch, request):
    fast = functools.partial(simplejpeg.decode_jpeg, fastupsample=True)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", fast)
    libjpeg.matches_pillow.cache_clear()
    request.addfinalizer(libjpeg.matches_pillow.cache_clear)
    data = saved(PHOTO.resize((308, 196)))
    loaded, _ = image(data, {"kernels": False})
    assert loaded.tobytes() == Image.open(io.BytesIO(data)).tobytes()
    assert image(data[:3000] + data[4000:], {"kernels": False})[1]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_orientations(mode, tag):
    (exif := Image.Exif())[0x0112] = tag
    data = saved(PHOTO.convert(mode), exif=exif)
    assert outcome(data) == outcome(data, kernels=False)


@settings(max_examples=150)
@given(st.booleans(), st.booleans(), st.floats(0, 1), st.binary(min_size=1, max_size=4))
def test_damage_has_the_same_outcome_on_both_paths(progressive, lenient, place, junk):
    data = bytearray(saved(PHOTO, progressive=progressive))
    at = int(place**2 * (len(data) - 8))
    data[at : at + len(junk)] = junk
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
        patch.setattr("qwen_vl_safe._image.jpeg.is_thorough", lambda job: True)
        limit = {"max_source_pixels": 10**6}
        assert outcome(bytes(data), **limit) == outcome(bytes(data), kernels=False, **limit)


@pytest.mark.parametrize("shrink", [3.5, 5, 11, 21])
@pytest.mark.parametrize("quality", [60, 95])
def test_no_reduced_decode_is_wasted(monkeypatch, shrink, quality):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (960, 1200, 3), np.uint8))
    for picture in (synthetic.texture(Size(960, 1200)), noise):
        decoded, fine_detail = [], jpeg_reduced._fine_detail
        jpeg = Jpeg(saved(picture, quality=quality), make_loader().job(threads=1))
        with monkeypatch.context() as patch:
            patch.setattr(
                jpeg_reduced,
                "_fine_detail",
                lambda each, d=decoded, f=fine_detail: d.append(each) or f(each),
            )
            result = jpeg_reduced.decode_reduced(
                jpeg, Image.open(io.BytesIO(jpeg.data)), Size(int(960 / shrink), int(1200 / shrink))
            )
        assert decoded == ([] if result is None else [result])
        assert result is not None or picture is noise or shrink < 5


@pytest.mark.skipif(bool(why_unavailable()), reason="the kernels are not built")
def test_a_grey_file_is_resized_from_its_one_plane(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (90, 130), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    channels, decode_into = [], libjpeg.decode_into

    def noting(data, pixels):
        channels.append(pixels.shape[2])
        decode_into(data, pixels)

    monkeypatch.setattr(libjpeg, "decode_into", noting)
    ours = safe.fetch_image({"image": file.getvalue()})
    assert ours.tobytes() == Image.open(file).convert("RGB").resize(ours.size).tobytes()
    assert channels == [1]

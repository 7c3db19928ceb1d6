"""The two short cuts in decoding a JPEG: into an array, and at reduced size."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._image import decode, jpeg
from qwen_vl_safe._image.jpeg import decode_to_array
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._sources.blob import MemoryBlob
from tests.support.calls import image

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
def test_kinds_of_jpeg(settings):
    data = saved(PHOTO, **settings)
    pixels = decode_to_array(Image.open(io.BytesIO(data)), data)
    assert np.array_equal(pixels[..., :3], Image.open(io.BytesIO(data)))
    assert outcome(data) == outcome(data, kernels=False)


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
        patch.setattr(decode, "_verifies_every_jpeg", lambda job: True)
        limit = {"max_source_pixels": 10**6}
        assert outcome(bytes(data), **limit) == outcome(bytes(data), kernels=False, **limit)


@pytest.mark.parametrize("shrink", [3.5, 5, 11, 21])
@pytest.mark.parametrize("quality", [60, 95])
def test_no_reduced_decode_is_wasted(monkeypatch, shrink, quality):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (960, 1200, 3), np.uint8))
    for picture in (synthetic.texture(Size(960, 1200)), noise):
        decoded, fine_detail = [], jpeg._fine_detail
        with monkeypatch.context() as patch:
            patch.setattr(
                jpeg,
                "_fine_detail",
                lambda each, d=decoded, f=fine_detail: d.append(each) or f(each),
            )
            result = jpeg.decode_reduced(
                MemoryBlob(saved(picture, quality=quality)),
                Size(960, 1200),
                Size(int(960 / shrink), int(1200 / shrink)),
            )
        assert decoded == ([] if result is None else [result])
        assert result is not None or picture is noise or shrink < 5

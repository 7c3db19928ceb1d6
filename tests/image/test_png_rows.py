"""The quick way through a PNG, held to Pillow's own decoder on sound and on damaged files."""

import io
import pickle
import random
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks.media import WholeImage, load_image
from qwen_vl_safe._image import png_rows
from qwen_vl_safe._kernels import why_unavailable
from tests.support import pngs

SEEDS = range(4)
CASES = 60


def state(image):
    palette = image.getpalette() if image.mode == "P" else None
    return image.mode, image.size, image.tobytes(), image.info, palette


def outcome(load):
    try:
        return load()
    except safe.VisionError as error:
        return type(error), str(error)


def everything_we_make_of(data, **settings):
    options = safe.Options(max_damage=1.0, **settings)

    def as_part():
        part = {"image": data, "min_pixels": 28 * 28}
        return state(safe.fetch_image(part, options=options))

    def as_frames():
        return safe.fetch_video({"video": [data, data]}, options=options).numpy().tobytes()

    def for_a_framework():
        def decode(file):
            image = file.open()
            image.load()
            return state(image)

        return load_image(data, decode)

    return [outcome(load) for load in (as_part, as_frames, for_a_framework)]


def by_pillow_alone(data, **settings):
    with mock.patch.object(png_rows, "Rows", return_value=None):
        return everything_we_make_of(data, **settings)


@pytest.fixture(autouse=True)
def each_load_decodes_in_many_bands(monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_REUSE_BYTES", "0")
    monkeypatch.setattr(png_rows, "_BAND_BYTES", 1000)


@pytest.mark.parametrize(("colour", "depth"), pngs.KINDS)
def test_every_kind_of_row_is_pillows(colour, depth):
    chance = random.Random(f"{colour} {depth}")
    for width in (*range(1, 20), 63, 64, 65, 700):
        data = pngs.assemble(pngs.random_chunks(chance, colour, depth, width, interlaced=False))
        ours, right = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
        png_rows.read_rows(ours, data).preload()
        right.load()
        assert state(ours) == state(right), width
        assert (ours.text, ours.private_chunks) == (right.text, right.private_chunks)
        assert state(pickle.loads(pickle.dumps(ours))) == state(pickle.loads(pickle.dumps(right)))


@pytest.mark.parametrize("seed", SEEDS)
def test_sound_files_load_as_by_pillow_alone(seed):
    chance = random.Random(seed)
    for case in range(CASES):
        data = pngs.assemble(pngs.random_chunks(chance))
        settings = chance.choice([{}, {}, {"kernels": False}, {"exif_orientation": False}])
        ours = everything_we_make_of(data, **settings)
        assert ours == by_pillow_alone(data, **settings), case
        assert ours[0][0] == "RGB", case


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_files_load_or_fail_as_by_pillow_alone(seed, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", seed % 2 == 1)
    chance = random.Random(seed)
    for case in range(CASES):
        data = pngs.damaged(chance, pngs.random_chunks(chance))
        assert everything_we_make_of(data) == by_pillow_alone(data), case


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "LA", "1", "I;16"])
def test_pillow_inflates_no_ordinary_file(mode, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (300, 290, 4), np.uint8)
    source = Image.fromarray(noise)
    source = source.convert("L").convert(mode) if mode == "I;16" else source.convert(mode)
    source.save(file := io.BytesIO(), "PNG")
    expected = safe.fetch_image({"image": source})
    monkeypatch.setattr(Image.core, "zip_decoder", lambda *_: pytest.fail("Pillow inflates it"))
    assert safe.fetch_image({"image": file.getvalue()}).tobytes() == expected.tobytes()
    assert WholeImage(file.getvalue()).open().tobytes() == source.tobytes()


@pytest.mark.skipif(bool(why_unavailable()), reason="the kernels are not built")
def test_every_colour_under_every_alpha_is_laid_on_white_as_by_pillow():
    pixels = np.empty((256, 256, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = np.arange(256)[:, None], np.arange(256)[:, None]
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    ours = safe.fetch_image({"image": file.getvalue()}, 16)
    assert ours.tobytes() == safe.to_rgb(Image.fromarray(pixels)).tobytes()


def test_an_orientation_after_the_pixels_is_applied():
    chunks = pngs.random_chunks(random.Random(0), 2, 8, 64, 32, interlaced=False, extras=False)
    chunks.insert(-1, (b"eXIf", pngs.exif_block(6)))
    data = pngs.assemble(chunks)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    ours = safe.fetch_image({"image": data, "min_pixels": 32 * 32}, 16)
    assert (ours.size, ours.tobytes()) == ((32, 64), upright.tobytes())


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(b"\0white" * 3, "only 3 of its 4 rows"), (b"\0white" * 3 + b"\7white", "unknown filter 7")],
)
def test_rows_that_a_writer_left_out_are_not_given_as_black(rows, cause, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many trainers set it
    description = struct.pack(">IIBB3x", 5, 4, 8, 0)
    data = pngs.assemble([(b"IHDR", description), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")])
    assert Image.open(io.BytesIO(data)).getpixel((0, 3)) == 0
    for error_type, message in everything_we_make_of(data):
        assert issubclass(error_type, safe.MediaError) and cause in message


def test_a_stream_that_inflates_to_far_more_than_its_rows_is_not_held():
    description = struct.pack(">IIBB3x", 8, 8, 8, 0)
    chunks = [(b"IHDR", description), (b"IDAT", zlib.compress(bytes(1 << 24))), (b"IEND", b"")]
    data = pngs.assemble(chunks)
    assert png_rows.read_rows(Image.open(io.BytesIO(data)), data) is None


def test_an_interlaced_file_that_was_written_short_is_repaired():
    header, *pixels, end = pngs.random_chunks(random.Random(0), 2, 8, 56, 56, True, extras=False)
    rows = zlib.decompress(b"".join(body for _, body in pixels))
    short = pngs.assemble([header, (b"IDAT", zlib.compress(rows[:-3000])), end])
    repairs = []
    safe.fetch_image({"image": short}, on_repair=repairs.append)
    assert [repair.kind for repair in repairs] == ["truncated"]


@pytest.mark.parametrize("kind", [b"iCCP", b"cLLI", b"pHYs"])
def test_a_wrong_checksum_on_spare_metadata_costs_no_pixel(kind):
    header, *rest = pngs.random_chunks(random.Random(0), 2, 8, 56, 56, False, extras=False)
    spoilt = pngs.assemble([header, (kind, b"metadata!"), *rest]).replace(b"data!", b"data?")
    right = safe.fetch_image({"image": pngs.assemble([header, *rest])})
    assert safe.fetch_image({"image": spoilt}).tobytes() == right.tobytes()

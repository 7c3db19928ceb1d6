"""Images look as a viewer shows them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size
from tests.support.barcode import draw
from tests.support.calls import image


def saved(picture, format="PNG", **settings):
    picture.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(Image.fromarray(draw(3, 168, 112)), format, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for source in (data, Image.open(io.BytesIO(data))):
        loaded, _ = image(source)
        assert (loaded.size, loaded.tobytes()) == (shown.size, shown.tobytes())
        assert ImageOps.exif_transpose(loaded).tobytes() == loaded.tobytes()
    if format != "TIFF":
        assert (
            image(data, {"exif_orientation": False})[0].tobytes()
            == Image.open(io.BytesIO(data)).tobytes()
        )


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("LA", {}),
        ("RGBA", {}),
        ("P", {"transparency": 0}),
        ("L", {"transparency": 0}),
        ("RGB", {"transparency": (0, 0, 0)}),
    ],
)
def test_transparency_is_laid_on_white(mode, settings):
    assert (np.asarray(image(saved(Image.new(mode, (56, 56)), **settings))[0]) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled(format):
    assert (
        np.asarray(
            image(saved(Image.fromarray(np.full((56, 56), 100 * 257, np.uint16)), format))[0]
        )
        == 100
    ).all()


def test_large_png_metadata():
    (text := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 3_000_000, zip=True)
    picture = Image.new("RGB", (56, 56), "red")
    for settings in ({"pnginfo": text}, {"icc_profile": b"x" * 3_000_000}):
        loaded, repairs = image(saved(picture, **settings))
        assert loaded.tobytes() == picture.tobytes() and not repairs


def test_heif(monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(safe.DecodeError, match="pip install pillow-heif"),
    ):
        patch.setitem(sys.modules, "pillow_heif", None)
        image(b"\0\0\0\x18ftypheic" + bytes(50))
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (112, 56), "red")).save(
        buffer := io.BytesIO()
    )
    assert np.asarray(image(buffer)[0]).mean((0, 1)) == pytest.approx((255, 0, 0), abs=4)
    assert "HEIF" not in Image.OPEN


def test_the_callers_image_is_left_alone():
    picture = Image.new("RGB", (56, 56))
    loaded, _ = image(picture)
    loaded.putpixel((0, 0), (9, 9, 9))
    assert picture.getpixel((0, 0)) == (0, 0, 0)


def test_unreadable_images(images):
    for name in [*images.named("unreadable"), "cut_half_plain.webp"]:
        with pytest.raises(safe.DecodeError, match=name):
            image(images(name))
        loaded, repairs = image(images(name), {"on_unreadable": "placeholder"})
        assert loaded.size == (224, 224) and [repair.kind for repair in repairs] == ["placeholder"]


def test_size_is_refused_from_the_header(jpeg):
    data = bytearray(jpeg())
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = b"\xf0\x00\xf0\x00"
    with pytest.raises(safe.LimitError):
        image(bytes(data))
    with pytest.raises(safe.LimitError, match="max_source_pixels"):
        image(jpeg(), {"max_source_pixels": 100})
    with pytest.raises(safe.LimitError, match="max_output_bytes"):
        image(jpeg(), min_pixels=1e12)


@pytest.mark.parametrize("size", [Size(1200, 1600), Size(1201, 1599)])
@pytest.mark.parametrize("most", [20_000, 150_000, 600_000])
def test_fast_mode_stays_close(size, most):
    data = saved(synthetic.texture(size), "JPEG", quality=92)
    exact, fast = (
        np.asarray(image(data, {"resize": m}, max_pixels=most)[0], float) for m in ("exact", "fast")
    )
    assert np.abs(exact - fast).mean() < 0.5


def test_public_files(public_media):
    pillow_heif = pytest.importorskip("pillow_heif")
    upright = np.asarray(image(public_media / "images/exif_Landscape_1.jpg")[0], float)
    for path in sorted((public_media / "images").iterdir()):
        if path.suffix == ".avif" and ".avif" not in Image.registered_extensions():
            continue
        loaded, repairs = image(path)
        opened = (
            pillow_heif.open_heif(path).to_pillow() if path.suffix == ".heif" else Image.open(path)
        )
        if opened.mode.startswith("I"):
            values = np.asarray(opened)
            clear = values == opened.info.get("transparency", -1)
            grey = values / 257 if values.max() > 255 else values
            opened = Image.fromarray(np.where(clear, 255, grey).round().astype(np.uint8))
        shown = ImageOps.exif_transpose(opened).convert("RGBA")
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
        assert np.abs(np.asarray(shown.resize(loaded.size), float) - loaded).max() <= 2, path.name
        assert not repairs or path.name == "pil_hopper_bad_exif.jpg", path.name  # it is shredded
        if path.name.startswith("exif_"):  # the same scene, but for a digit
            assert np.abs(upright - loaded).mean() < 6, path.name


@pytest.mark.parametrize("cell", [1, 3, 16])
@pytest.mark.parametrize("shrink", [3.5, 7, 11])
def test_fast_mode_decodes_sharp_pictures_in_full(cell, shrink):
    blocks = np.random.default_rng(0).integers(0, 256, (960 // cell, 1200 // cell, 3), np.uint8)
    data = saved(
        Image.fromarray(np.roll(blocks.repeat(cell, 0).repeat(cell, 1), 5, (0, 1))), "JPEG"
    )
    most = 960 * 1200 / shrink**2
    exact, fast = (
        np.asarray(image(data, {"resize": m}, max_pixels=most)[0], float) for m in ("exact", "fast")
    )
    assert np.abs(exact - fast).mean() < 0.5


@pytest.fixture
def sideways(jpeg):
    (exif := Image.Exif())[0x0112] = 6
    return jpeg(exif=exif)


@pytest.mark.parametrize(
    ("hosts", "options", "turned"),
    [("", {}, True), ("all", {}, False), ("all", {"exif_orientation": True}, True)],
)
def test_an_image_that_a_framework_has_opened(sideways, monkeypatch, hosts, options, turned):
    monkeypatch.setenv("QWEN_VL_SAFE_HOSTS", hosts)
    loaded, _ = image(Image.open(io.BytesIO(sideways)), options)
    assert loaded.size == ((112, 168) if turned else (168, 112))
    assert image(sideways, options)[0].size == (112, 168)


def test_turning_by_default_is_warned_of_once(sideways, caplog):
    image(sideways, {"exif_orientation": True})
    assert not caplog.records
    image(sideways), image(sideways)
    assert ["exif_orientation=False" in each.message for each in caplog.records] == [True]


def from_a_phone(tag=6, size_tags=(0xA002, 0xA003)):
    """Stored 112 wide and 224 high, and shown the other way round."""
    (exif := Image.Exif())[0x0112] = tag
    sizes = dict(zip(size_tags, (112, 224), strict=False))
    exif.update({0x8769: sizes} if 0xA002 in sizes else sizes)
    return Image.open(
        io.BytesIO(
            saved(Image.fromarray(draw(3, 224, 112)).rotate(90, expand=True), "JPEG", exif=exif)
        )
    )


@pytest.mark.parametrize(
    ("tag", "angle", "size_tags"), [(6, -90, (0xA002, 0xA003)), (8, 90, (0x0100, 0x0101))]
)
def test_a_stale_tag_turns_nothing(tag, angle, size_tags, caplog):
    turned = from_a_phone(tag, size_tags).rotate(angle, expand=True)
    for source in (turned, saved(turned, exif=turned.info["exif"])):
        loaded, _ = image(source)
        assert (loaded.size, loaded.tobytes()) == ((224, 112), turned.tobytes())
        assert ImageOps.exif_transpose(loaded).size == (224, 112)
    assert image(turned.resize((170, 84)))[0].size == (168, 84)
    assert ["turned already" in each.message for each in caplog.records] == [True]


def test_an_edit_that_turns_nothing_leaves_the_tag_in_force(caplog):
    assert image(from_a_phone().convert("L"))[0].size == (224, 112)
    assert image(from_a_phone().resize((56, 112)))[0].size == (112, 56)
    assert image(from_a_phone().crop((0, 0, 112, 84)))[0].size == (84, 112)
    assert "turned already" not in caplog.text
    assert image(from_a_phone(size_tags=()).copy())[0].size == (224, 112)
    assert "nothing shows whether it had been turned already" in caplog.text


def test_the_error_of_another_packages_plugin_is_about_the_image(monkeypatch):
    class Plugin(ImageFile.ImageFile):
        def _open(self):
            self._mode, self._size = "RGB", (56, 56)

        def load(self):
            raise RuntimeError("bad frame")

    Image.init()
    monkeypatch.setattr(Image, "ID", ["OTHER", *Image.ID])
    monkeypatch.setitem(Image.OPEN, "OTHER", (Plugin, lambda head: head.startswith(b"OTHER")))
    with pytest.raises(safe.DecodeError, match="bad frame"):
        image(b"OTHER format")


@pytest.mark.parametrize("bug", [TypeError, ValueError, OSError])
def test_a_bug_of_ours_is_not_blamed_on_the_image(monkeypatch, jpeg, bug):
    def broken(*_):
        raise bug("ours")

    monkeypatch.setattr("qwen_vl_safe._image.jpeg_damage.salvage", broken)
    with pytest.raises(bug, match="ours") as raised:
        image(jpeg(), {"on_unreadable": "placeholder"})
    assert not isinstance(raised.value, safe.VisionError)

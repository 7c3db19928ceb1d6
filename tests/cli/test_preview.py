"""What ``preview`` draws of a record, for this package's loader and for a trainer's."""

import json
import os

import numpy as np
import pytest
from PIL import Image

from qwen_vl_safe._cli import lettering
from qwen_vl_safe._cli.main import main
from tests.frameworks import media
from tests.support.barcode import read_code


def asking(question, answer="A thing.", **columns):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **columns}


@pytest.fixture
def preview(tmp_path, capsys):
    """The exit code, the text and the pixels of a record's sheet."""

    def run(record, *flags):
        (path := tmp_path / "data.jsonl").write_text(f"{{}}\n{json.dumps(record)}\n")
        arguments = [path, "--record", 1, "--root", tmp_path, "-o", tmp_path / "sheet.png", *flags]
        code = main(["preview", *map(str, arguments)])
        return code, capsys.readouterr().out, np.asarray(Image.open(tmp_path / "sheet.png"))

    return run


def test_text_boxes_and_errors(preview, tmp_path):
    Image.new("RGB", (224, 112)).save(tmp_path / "black.png")
    record = asking(
        '<image><video>Answer as {"bbox_2d": [x1, y1, x2, y2]}.',
        '\x1b[31m[{"bbox_2d": [500, 0, 750, 500], "label": "cat"}]',
        images=["black.png"],
        videos=["absent.mp4"],
        objects={"ref": ["dog"], "bbox": [[0, 56, 56, 212]]},
    )
    code, shown, pixels = preview(record, "--patch-size", 16)
    assert code == 1 and "absent.mp4: no such file" in shown and "assistant: \\x1b[31m" in shown
    assert [line for line in shown.splitlines() if line.startswith("box")] == [
        "box 'cat' at (112, 0) to (168, 64)",
        "box 'dog' at (0, 64) to (56, 128); it reaches outside the image",
    ]
    assert (pixels == (0, 255, 120)).all(axis=2).sum() > 500
    assert main(["preview", str(tmp_path / "data.jsonl"), "--record", "2"]) == 2


def test_a_photo_lies_as_the_trainer_leaves_it(preview, tmp_path, monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (800, 400), "blue").save(tmp_path / "phone.jpg", exif=exif)
    record = asking("<image>What?", images=["phone.jpg"])
    monkeypatch.setenv("MAX_PIXELS", str(28 * 28 * 50))
    assert "image of 392x812; 406 tokens" in preview(record)[1]
    _, shown, pixels = preview(record, "--for", "swift")
    assert "image of 280x140; 50 tokens" in shown and "shown as stored" in shown
    is_blue = (pixels[..., 2] > 240) & (pixels[..., 0] < 10)
    assert (is_blue.any(axis=0).sum(), is_blue.any(axis=1).sum()) == (280, 140)


def test_the_frames_that_llamafactory_takes(preview, tmp_path, videos):
    pytest.importorskip("yaml")
    (config := tmp_path / "train.yaml").write_text(
        "video_maxlen: 3\nvideo_min_pixels: 76800\nvideo_max_pixels: 76800\n"
    )
    record = asking("<video>What?", videos=[videos("plain.mp4")])
    code, shown, pixels = preview(record, "--for", "llamafactory", "--config", config)
    assert code == 0 and "4 frames of 308x252" in shown
    tiles = [pixels[top:][:252, left:][:, :308] for top in (-564, -282) for left in (8, 644)]
    assert [read_code(tile)[0] for tile in tiles] == [0, 74, 149, 149]


def test_a_file_that_the_trainer_cannot_decode_is_an_error(preview, tmp_path):
    media.picture(1).save(tmp_path / "old.bmp")
    code, shown, _ = preview(asking("What?", images=["old.bmp"]), "--for", "transformers")
    assert code == 1 and "needs_repair" in shown


@pytest.fixture
def only_fonts_in(tmp_path, monkeypatch):
    """A folder whose fonts are the only ones installed."""
    (folder := tmp_path / "fonts").mkdir()
    cache = f"<cachedir>{tmp_path}/font-cache</cachedir>"
    (config := tmp_path / "fonts.conf").write_text(
        f"<fontconfig><dir>{folder}</dir>{cache}</fontconfig>"
    )
    monkeypatch.setenv("FONTCONFIG_FILE", str(config))
    for name in ("XDG_DATA_HOME", "XDG_DATA_DIRS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(lettering, "_fonts_in_use", lettering._fonts_in_use[:1])
    caches = (lettering._font_with, lettering._font, lettering._width)
    for each in caches:
        each.cache_clear()
    yield folder
    for each in caches:
        each.cache_clear()


def write_font_of_one_square(path, character):
    builder = pytest.importorskip("fontTools.fontBuilder").FontBuilder(1000, isTTF=True)
    pen = pytest.importorskip("fontTools.pens.ttGlyphPen").TTGlyphPen(None)
    blank = pen.glyph()
    pen.moveTo((0, 0))
    for corner in ((0, 800), (1000, 800), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": blank, "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Square", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems' fonts cannot be hidden")
@pytest.mark.parametrize("has_fontconfig", [True, False])
def test_chinese_is_drawn_with_an_installed_font(
    preview, only_fonts_in, monkeypatch, has_fontconfig
):
    if not has_fontconfig:
        monkeypatch.setenv("PATH", "")
    write_font_of_one_square(only_fonts_in / "wqy-microhei.ttc", "世")
    _, shown, pixels = preview(asking("世" * 200))
    assert "世世" in shown and "No installed font" not in shown
    assert (pixels == 235).all(axis=2).sum() > 200 * 15 * 11  # none ran off the sheet
    _, shown, first = preview(asking("界"))
    assert "No installed font" in shown and not np.array_equal(first, preview(asking("好"))[2])


def test_line_breaks_and_what_is_learned(preview, tmp_path):
    Image.new("RGB", (56, 56)).save(tmp_path / "black.png")
    _, shown, pixels = preview(asking("<image>One\nTwo", "Three\nFour", images=["black.png"]))
    assert "\n  user: <image>One\n  Two\n* assistant: Three\n* Four\n" in shown
    assert (pixels[..., 2].astype(int) - pixels[..., 0] > 80).sum() > 100  # in blue

"""Good files that tempt a loader to differ from its framework, and cut ones to plant among them."""

import json
import struct
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.barcode import draw
from tests.support.encoding import encode

GOOD_IMAGES = ["photo.jpg", "turned.jpg", "clear.png"]
GOOD_VIDEOS = ["bt709.mp4", "rotated.mp4"]
CUT_IMAGES = ["cut.jpg", "cut_grey.jpg", "cut.png"]
CUT_VIDEOS = ["cut.mp4"]
GOOD, CUT = GOOD_IMAGES + GOOD_VIDEOS, CUT_IMAGES + CUT_VIDEOS
FRAMES = 75
BOX = (16, 24, 64, 96)  # of the red object on the stored pixels of turned.jpg

_QUARTER_TURN = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)


def picture(code, size=(320, 240)):
    noise = np.random.default_rng(code).integers(-8, 9, (*size[::-1], 3))
    return Image.fromarray((draw(code, *size) + noise).clip(0, 255).astype(np.uint8))


def cut(path, kept=0.6):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])


def plant(folder):
    picture(1).save(folder / "photo.jpg")
    turned, exif = Image.new("RGB", (160, 128), "blue"), Image.Exif()
    turned.paste("red", BOX)
    exif[0x0112] = 6
    turned.save(folder / "turned.jpg", exif=exif)
    clear = picture(2)
    clear.putalpha(Image.linear_gradient("L").resize(clear.size))
    clear.save(folder / "clear.png")
    picture(3).save(folder / "cut.jpg")
    picture(4, (160, 120)).convert("L").save(folder / "cut_grey.jpg")
    picture(5).save(folder / "cut.png")

    encode(folder / "bt709.mp4", range(FRAMES), matrix="bt709", tag=True)
    encode(folder / "rotated.mp4", range(FRAMES))
    data = bytearray((folder / "rotated.mp4").read_bytes())
    matrix_at = data.rindex(b"tkhd") + 44
    data[matrix_at : matrix_at + len(_QUARTER_TURN)] = _QUARTER_TURN
    (folder / "rotated.mp4").write_bytes(data)
    encode(folder / "cut.mp4", range(FRAMES), mux={"movflags": "faststart"})
    for name in CUT:
        cut(folder / name)
    return folder


def frame_list(folder, count=6):
    for number in range(count):
        picture(number, (96, 64)).save(folder / f"frame{number}.jpg")
    return [str(folder / f"frame{number}.jpg") for number in range(count)]


def spoil(frames):
    """Remove frame 0 and make frame 3 a web page. Returns the list as it is repaired."""
    Path(frames[0]).unlink()
    Path(frames[3]).write_text("<html><body>404</body></html>")
    return [frames[1], *frames[1:3], frames[2], *frames[4:]]


def plant_image_kinds(folder):
    """One file for each way that an adapter has with a good image."""
    photo = picture(7, (333, 250))
    for tag in range(1, 9):
        (exif := Image.Exif())[0x0112] = tag
        photo.save(folder / f"tag{tag}.jpg", exif=exif)
    photo.save(folder / "plain.jpg")
    photo.save(folder / "progressive.jpg", progressive=True)
    photo.convert("L").save(folder / "grey.jpg")
    photo.convert("CMYK").save(folder / "cmyk.jpg")
    photo.save(folder / "screen.png")
    photo.save(folder / "keyed.png", transparency=photo.getpixel((0, 0)))
    photo.convert("RGBA").save(folder / "opaque.png")
    photo.convert("P").save(folder / "palette.png")
    photo.resize((2300, 1900)).save(folder / "several_blocks.jpg")
    photo.resize((20, 12)).save(folder / "tiny.jpg")
    photo.resize((1500, 9)).save(folder / "strip.png")
    photo.putalpha(Image.linear_gradient("L").resize(photo.size))
    photo.save(folder / "clear.png")
    return sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".png"))


def ledger_lines(folder, *events):
    lines = [line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    return [entry for entry in map(json.loads, lines) if not events or entry["event"] in events]


def files_named(folder, *events):
    return {Path(entry["source"]).name for entry in ledger_lines(folder, *events)}

"""Media in any shape is read or refused, and whatever upstream gets right works here."""

import base64
import io
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image, UnidentifiedImageError

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process as vp
from tests.support.barcode import codes_of, draw
from tests.support.calls import chat, image, video
from tests.support.encoding import encode
from tests.support.libraries import torchcodec_works

PICTURE = Image.fromarray(draw(3))
RAMP = np.tile(np.arange(256), (56, 1))


@pytest.mark.parametrize("count", [8, 1])
def test_vllms_sequence_of_jpegs(jpeg, count):
    text = ",".join(base64.b64encode(jpeg(code)).decode() for code in range(count))
    assert codes_of(video(f"data:video/jpeg;base64,{text}").frames)[:count] == list(range(count))


@pytest.mark.parametrize(
    "part", [{"type": "image_pil", "image_pil": PICTURE}, {"image_pil": PICTURE}]
)
def test_an_image_pil_part(part):
    loaded = safe.load_vision(chat(part), image_patch_size=14)
    assert len(loaded.images) == 1 and loaded.conversations[0]["content"][0]["type"] == "image"


@pytest.mark.parametrize(
    "content",
    [
        [PICTURE, "What is it?"],
        PICTURE,
        [draw(1)],
        [[{"image": "a.jpg"}]],
        [{"type": "tool_result", "content": [{"type": "image", "image": "a.jpg"}]}],
        [{"type": "file", "file": {"file_data": "data:image/png;base64,AAAA"}}],
        [{"inline_data": {"mime_type": "video/mp4", "data": "AAAA"}}],
        [{"image": PICTURE, "video": "a.mp4"}],
    ],
    ids=lambda content: f"{content!r:.40}".replace("0x", "")[:24],
)
def test_media_is_never_dropped(content):
    with pytest.raises(safe.InvalidElementError, match="message 0, part 0.*its own part"):
        safe.process_vision_info([{"role": "user", "content": content}])


def test_text_that_only_speaks_of_media():
    parts = [
        {"type": "tool_use", "input": {"image": "a.jpg"}},
        {"type": "text", "text": "data:image/png;base64,AAAA", "image": None},
        {"type": "audio", "audio": np.zeros((1, 2, 99))},
    ]
    assert safe.process_vision_info(chat(*parts)) == (None, None)


@pytest.mark.parametrize(("pattern", "first"), [("%03d.png", 0), ("shot_%d.jpg", 1)])
def test_numbered_frames(tmp_path, pattern, first, request):
    for code in range(60):
        Image.fromarray(draw(code)).save(tmp_path / (pattern % (first + code)), quality=95)
    loaded = video(path := str(tmp_path / pattern))
    assert codes_of(loaded.frames) == loaded.indices == [0, 20, 39, 59] and not loaded.repairs
    assert loaded.metadata["fps"] == pytest.approx(25)
    with pytest.raises(safe.LimitError):
        video(path, {"allowed_folders": tmp_path / "other"})
    if torchcodec_works():
        theirs = request.getfixturevalue("upstream").fetch_video(
            {"video": path, "min_pixels": 10_000}
        )
        assert torch.equal(loaded.frames, theirs)


@pytest.mark.parametrize("name", ["{}.jpg", "frame_{:04d}.PNG"])
def test_a_folder_of_frames(tmp_path, name):
    for code in range(12):
        Image.fromarray(draw(code)).save(tmp_path / name.format(code), quality=95)
    for other in ("notes.txt", "._0.jpg"):
        (tmp_path / other).write_text("not a frame")
    loaded = video(tmp_path, sample_fps=4)
    assert codes_of(loaded.frames) == list(range(12)) and loaded.sample_fps == 4
    assert not loaded.repairs


def test_other_spellings_of_a_path(tmp_path, images, monkeypatch):
    (tmp_path / "a b").mkdir()
    shutil.copy(images("plain.png"), path := tmp_path / "a b/c.png")
    monkeypatch.chdir(tmp_path)
    for name in (f"file:{path}", f"file:{path}".replace(" ", "%20"), "a b\\c.png", ".\\a b\\c.png"):
        assert image(name)[0].size == (308, 252), name
    PICTURE.save(tmp_path / "a b\\c.png")
    assert image("a b\\c.png")[0].size == (168, 112)


@pytest.mark.parametrize(("delay", "lossless"), [(100, True), (0, False)])
def test_an_animated_webp(tmp_path, delay, lossless):
    first, *rest = (Image.fromarray(draw(code)) for code in range(20))
    path = tmp_path / "a.webp"
    first.save(
        path, save_all=True, append_images=rest, duration=delay, lossless=lossless, quality=95
    )
    loaded = video(path)
    assert codes_of(loaded.frames) == loaded.indices == [0, 6, 13, 19] and not loaded.repairs
    assert (loaded.metadata["fps"], loaded.metadata["total_num_frames"]) == (10, 20)
    with safe.open_video(path) as opened:
        assert [codes_of(opened.read([n]).data) for n in (15, 2, 2)] == [[15], [2], [2]]
    with pytest.raises(safe.DecodeError):
        video(path.read_bytes()[:3000])


def twelve_bit_tiff(values):
    pairs = values.reshape(-1, 2)
    packed = np.stack([pairs[:, 0] >> 4, pairs[:, 0] << 4 | pairs[:, 1] >> 8, pairs[:, 1]], 1)
    height, width = values.shape
    tags = {
        256: width,
        257: height,
        258: 12,
        259: 1,
        262: 1,
        273: 110,
        278: height,
        279: packed.size,
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + packed.astype(np.uint8).tobytes()


def saved(values, kind):
    Image.fromarray(values).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "source",
    [
        saved((RAMP / 255).astype(np.float32), "TIFF"),
        Image.fromarray((RAMP / 255).astype(np.float32)),
        saved(RAMP.astype(np.float32), "TIFF"),
        saved(RAMP.astype(np.uint16), "PNG"),
        saved(RAMP.astype(np.uint16), "TIFF"),
        twelve_bit_tiff(RAMP * 4095 // 255),
        twelve_bit_tiff(RAMP[:, ::-1] * 4095 // 255),
    ],
    ids=range(7),
)
def test_wide_samples_give_the_ramp(source):
    assert np.asarray(image(source)[0]).mean() == pytest.approx(127.5, abs=0.5)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg width="9"/>', "SVG"),
        (b"<svg/>", "SVG"),
        (b"%PDF-1.7\n" + bytes(99), "PDF"),
        (b"\xff\x0a" + bytes(range(99)), "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(range(99)), "JPEG XL"),
    ],
)
def test_a_refusal_names_the_format(data, name):
    with pytest.raises(safe.DecodeError, match=name):
        image(data)


@pytest.mark.parametrize("data", [b"", b"<html>", b"no image at all"])
def test_what_is_no_image_is_pillows_error_too(data):
    with pytest.raises(UnidentifiedImageError) as raised:
        image(data)
    assert isinstance(raised.value, safe.DecodeError) and raised.typename == "DecodeError"


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("file", {"fps": float("inf"), "max_frames": 8}),
        ("file", {"fps": -1, "video_start": -1}),
        ("file", {"min_frames": -1, "max_frames": 8}),
        ("file", {"min_pixels": -1, "nframes": 2}),
        ("file", {"total_pixels": -1, "nframes": 2}),
        ("file", {"nframes": 4, "max_frames": "many", "sample_fps": 0, "resized_height": -1}),
        ("list", {"fps": "slow", "nframes": -1, "video_end": "never"}),
        ("image", {"min_pixels": -1, "resized_width": "wide"}),
        ("image", {"resized_height": 56, "resized_width": 84, "max_pixels": -1}),
    ],
)
def test_odd_values_as_upstream(upstream, videos, images, source, keys):
    still = images("plain.png")
    if source == "image":
        part = {"image": still, **keys}
        assert safe.fetch_image(part).tobytes() == upstream.fetch_image(part).tobytes()
    else:
        part = {"video": videos("plain.mp4") if source == "file" else [still] * 2, **keys}
        assert torch.equal(safe.fetch_video(part), upstream.fetch_video(part))


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_video_as_upstream(upstream, tmp_path, field_order):
    encode(path := tmp_path / "fields.mp4", range(10), params=f"{field_order}=1")
    part = {"video": str(path), "min_pixels": 10_000}
    assert torch.equal(safe.fetch_video(part), upstream.fetch_video(part))


def test_a_replaced_frame_range(monkeypatch, videos):
    monkeypatch.setattr(vp, "calculate_video_frame_range", lambda ele, *_: (ele["at"], 99, 0))
    for name in ("plain.mp4", "vfr.mkv"):
        assert video(videos(name), at=90, nframes=2).indices == [90, 99]
        by_index = video(videos(name), {"sample_by": "index"}, at=90, nframes=2)
        assert codes_of(by_index.frames) == [90, 99]


def test_a_replaced_to_rgb(monkeypatch, jpeg):
    monkeypatch.setattr(vp, "to_rgb", lambda picture: Image.new("RGB", picture.size, "blue"))
    assert image(jpeg())[0].getpixel((0, 0)) == (0, 0, 255)
    assert video([jpeg()] * 2).frames[:, 2].min() == 255

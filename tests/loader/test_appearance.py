"""`appearance="displayed"` gives what a player or browser shows."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

import qwen_vl_safe as safe
from qwen_vl_safe._loader.handlers import Item, differences
from qwen_vl_safe._loader.making import make_loader
from tests.support.barcode import PATCHES, codes_of, draw
from tests.support.calls import image, video
from tests.support.libraries import backend_works

DISPLAYED, STORED = {"appearance": "displayed"}, {"appearance": "stored"}
# The XYZ of each primary, under the D50 white that ICC profiles use.
SRGB = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])
ADOBE = np.array([[0.6097, 0.3111, 0.0195], [0.2053, 0.6257, 0.0609], [0.1492, 0.0632, 0.7446]])
P3 = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
BT2020 = np.array([[0.6735, 0.2790, -0.0019], [0.1657, 0.6753, 0.03], [0.1251, 0.0456, 0.7969]])


def light_in(primaries):
    """The bar code's picture as linear light in other primaries."""
    signal = draw(5) / 255
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return (light @ SRGB @ np.linalg.inv(primaries)).clip(0)


def patches(pixels):
    height, width, _ = pixels.shape
    return np.asarray(pixels, int)[
        int(0.62 * height), [width * (2 * n + 1) // 10 for n in range(5)]
    ]


def first_frame(path, options):
    return video(path, options).frames[0].permute(1, 2, 0).numpy()


def reasons(kind, source, options=STORED):
    loader = make_loader(options=safe.Options(**options))
    return differences(Item(kind, {kind: source}), loader.job(1))


def write(path, codec, pixel_format, frame, options=None, **settings):
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, rate=25, options=options or {})
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, pixel_format
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame.pts in range(6):
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


@pytest.mark.parametrize(("transfer", "number"), [("PQ", 16), ("HLG", 18)])
def test_hdr(tmp_path, transfer, number):
    nits = 203 * light_in(BT2020)
    if transfer == "PQ":
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        luminance = (nits @ [0.2627, 0.678, 0.0593]).clip(1e-6)[..., None] / 1000
        scene = nits / 1000 * luminance ** (1 / 1.2 - 1)
        upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    luma = signal @ [0.2627, 0.678, 0.0593]
    chroma = [(signal[..., c] - luma) / k for c, k in ((2, 1.8814), (0, 1.4746))]
    frame = av.VideoFrame(160, 120, "yuv444p10le")
    for plane, values in zip(
        frame.planes, [64 + 876 * luma, *(512 + 896 * c for c in chroma)], strict=True
    ):
        padding = plane.line_size // 2 - 160
        plane.update(np.pad(np.rint(values).astype(np.uint16), ((0, 0), (0, padding))))
    tags = {"color_trc": number, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    path = write(tmp_path / "hdr.mkv", "ffv1", "yuv444p10le", frame, **tags)
    assert np.abs(patches(first_frame(path, STORED)) - PATCHES).max() > 40
    assert np.abs(patches(first_frame(path, DISPLAYED)) - PATCHES).max() < 16
    assert reasons("video", path) == ["HDR"] and not reasons("video", path, {})
    assert video(path).frames.equal(video(path, DISPLAYED).frames)


@pytest.mark.parametrize(
    ("codec", "settings"),
    [
        ("libx265", {"x265-params": "log-level=none:pools=none:atc-sei=18"}),
        ("libx264", {"x264-params": "alternative-transfer=arib-std-b67"}),
    ],
)
def test_hlg_that_only_the_packets_tell_of(tmp_path, codec, settings):
    frame = av.VideoFrame.from_ndarray(draw(5), format="rgb24")
    stated, hidden = (
        write(tmp_path / f"{number}.mp4", codec, "yuv420p10le", frame, settings, **tags)
        for number in (18, 14)
        for tags in [{"color_trc": number, "color_primaries": 9, "colorspace": 9}]
    )
    assert video(hidden).frames.equal(video(stated).frames)
    assert not video(hidden).frames.equal(video(hidden, STORED).frames)
    assert reasons("video", hidden) == ["HDR"]


def test_a_frame_that_has_faded_out_is_white(tmp_path):
    clear = np.dstack([draw(5), np.zeros(draw(5).shape[:2], np.uint8)])
    path = write(
        tmp_path / "a.mov", "png", "rgba", av.VideoFrame.from_ndarray(clear, format="rgba")
    )
    assert video(path).frames.min() == 255


def profile(primaries, gamma):
    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256))
    tags = {b"wtpt": xyz(primaries.sum(0))}
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {letter + b"XYZ": xyz(primary), letter + b"TRC": curve}
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table, offset = table + struct.pack(">4sII", name, offset, len(data)), offset + len(data)
    header = struct.pack(">I4xI", offset, 0x02100000) + b"mntrRGB XYZ " + bytes(12) + b"acsp"
    header = (header.ljust(68, b"\0") + xyz([0.9642, 1, 0.8249])[8:]).ljust(128, b"\0")
    return header + table + b"".join(tags.values())


def saved(picture, **keywords):
    picture.save(buffer := io.BytesIO(), **keywords)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("primaries", "mode", "kind"), [(ADOBE, "RGB", "JPEG"), (P3, "RGBA", "PNG")]
)
def test_icc_profiles(primaries, mode, kind):
    picture = Image.fromarray(np.rint(255 * light_in(primaries) ** (1 / 2.2)).astype(np.uint8))
    picture = picture.convert(mode)
    if mode == "RGBA":
        picture.paste((0, 0, 0, 0), (0, 0, 20, 20))
    data = saved(picture, format=kind, quality=98, icc_profile=profile(primaries, 2.2))
    stored, shown = (np.asarray(image(data, options)[0]) for options in ({}, DISPLAYED))
    assert (
        np.abs(patches(stored) - PATCHES).max() > 40 > 10 > np.abs(patches(shown) - PATCHES).max()
    )
    assert mode == "RGB" or (shown[5, 5] == 255).all()
    assert np.abs(patches(first_frame([data, data], DISPLAYED)) - PATCHES).max() < 10
    assert reasons("image", data) == reasons("video", [data]) == ["ICC profile"]


@pytest.mark.parametrize("icc", ["sRGB", "broken"])
def test_a_profile_that_changes_nothing(icc):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(
        Image.fromarray(draw(5)), format="JPEG", icc_profile=srgb if icc == "sRGB" else srgb[:99]
    )
    assert image(data, DISPLAYED)[0].tobytes() == image(data)[0].tobytes()
    assert reasons("image", data) == []


@pytest.mark.parametrize(
    ("name", "aspect", "width"), [("a.mp4", Fraction(4, 3), 213), ("a.ts", Fraction(1, 2), 80)]
)
def test_pixels_are_made_square(tmp_path, name, aspect, width):
    frame = av.VideoFrame.from_ndarray(draw(5), format="rgb24")
    path = write(tmp_path / name, "libx264", "yuv420p", frame, sample_aspect_ratio=aspect)
    assert safe.fetch_frames(path, [0]).data.shape[2:] == (120, 160)
    shown = safe.fetch_frames(path, [0], options=safe.Options(**DISPLAYED)).data
    assert shown.shape[2:] == (120, width) and codes_of(shown) == [5]
    height, resized = video(path, DISPLAYED, min_pixels=200_000).frames.shape[2:]
    assert resized / height == pytest.approx(width / 120, rel=0.08)
    assert reasons("video", path) == ["non-square pixels"]
    if backend_works("decord") and name == "a.mp4":
        with pytest.raises(safe.DecodeError, match="only pyav"):
            video(path, {**DISPLAYED, "backends": "decord"})


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("8.webm", "libvpx", "yuva420p"),
    ],
)
def test_alpha_is_laid_on_white(tmp_path, name, codec, pixel_format):
    pixels = np.zeros((120, 160, 4), np.uint8)
    pixels[40:80, 60:100, 3] = 255
    frame = av.VideoFrame.from_ndarray(pixels, format="rgba")
    path = write(tmp_path / name, codec, pixel_format, frame, {"auto-alt-ref": "0"})
    assert video(path, STORED).frames.max() < 8
    loaded = video(path)
    assert loaded.frames.equal(video(path, DISPLAYED).frames)
    assert loaded.frames[..., :20, :20].min() > 245 and loaded.frames[..., 50:60, 80:88].max() < 10
    assert not loaded.repairs and reasons("video", path) == ["alpha"]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "alpha"),
    [
        ("a.mov", "qtrle", "argb", 255),
        ("a.mov", "prores_ks", "yuva444p10le", 255),
        ("a.webm", "libvpx-vp9", "yuva420p", 255),
        ("a.mkv", "ffv1", "yuva420p", 255),
        ("a.gif", "gif", "rgb8", 255),
        ("a.avi", "rawvideo", "bgra", 0),
        ("a.mov", "qtrle", "argb", 0),
        ("a.mkv", "ffv1", "bgra", 0),
    ],
)
def test_alpha_that_hides_nothing_changes_no_bit(tmp_path, name, codec, pixel_format, alpha):
    pixels = np.dstack([draw(5), np.full((120, 160), alpha, np.uint8)])
    frame = av.VideoFrame.from_ndarray(pixels, format="rgba")
    path = write(tmp_path / name, codec, pixel_format, frame, {"auto-alt-ref": "0"})
    assert video(path).frames.equal(video(path, STORED).frames)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "%d.png"])
def test_a_clear_colour_of_a_palette_is_white(tmp_path, name):
    pictures = [Image.new("P", (56, 56)) for _ in range(2)]
    for number, picture in enumerate(pictures):
        picture.putpalette([200, 0, 0, 0, 0, 0])
        picture.paste(1, (40, 40 + number, 56, 56))
        picture.save(tmp_path / f"{number}.png", transparency=0)
    if "%" not in name:
        pictures[0].save(tmp_path / name, save_all=True, append_images=pictures[1:], transparency=0)
    for options in [{}, STORED] if name == "a.gif" else [{}]:
        assert video(tmp_path / name, options).frames[..., :20, :20].min() == 255


def test_an_ordinary_video_is_the_same_either_way(videos):
    path = videos("rotate_90.mp4")
    assert video(path, DISPLAYED).frames.equal(video(path, STORED).frames) and not reasons(
        "video", path
    )

"""81 videos and 24 images in the awkward shapes people really have, and the truth about each.

kind    valid | damaged (some frames survive) | unreadable (an error is the right answer)
codes   bar codes in display order (damaged files: those of the intact original)
times   display time of each, in seconds from the first
size    upright [width, height] of the first frame
"""

import struct
from functools import partial

import av
import numpy as np
from PIL import Image

from tests.support.barcode import draw
from tests.support.corpus import Corpus
from tests.support.encoding import FPS, N, add_audio, add_cover, boxes, encode, remux


def videos(folder):
    corpus = Corpus(folder)
    _add_encoded(corpus)
    _add_rewritten(corpus)
    _add_damaged(corpus)
    _add_unreadable(corpus)
    return corpus


def _add_video(corpus, name, recipe, codes=range(N), kind="valid", ms=None, size=(160, 120)):
    codes = list(codes)
    times = [(t - ms[0]) / 1000 for t in ms] if ms else [i / FPS for i in range(len(codes))]
    corpus.add(name, recipe, kind=kind, codes=codes, times=times, size=list(size))


def _edited(corpus, original, edit=bytes):
    """A recipe for what ``edit`` makes of another file's bytes."""
    return lambda _: edit(corpus.bytes(original))


def _add_encoded(corpus):
    def clip(name, codes=range(N), ms=None, size=(160, 120), **settings):
        recipe = partial(encode, codes=codes, ms=ms, size=size, **settings)
        _add_video(corpus, name, recipe, codes, ms=ms, size=size)

    clip("plain.mp4")
    clip("faststart.mp4", mux={"movflags": "faststart"})
    clip("plain.mkv")
    clip("mpegts.ts")
    clip("fragmented.mp4", mux={"movflags": "frag_keyframe+empty_moov+default_base_moof"})
    clip("no_bframes.mp4", params="bframes=0")
    clip("b_pyramid.mp4", params="bframes=7:b-pyramid=normal")
    for ext in ("mp4", "mkv", "ts"):
        clip(
            f"open_gop.{ext}",
            params="bframes=4:b-pyramid=normal:open-gop=1:keyint=24:min-keyint=24",
        )
        clip(f"open_gop_hevc.{ext}", codec="libx265")
    clip("intra_refresh.mp4", params="bframes=0:ref=1:intra-refresh=1")
    clip("single_keyframe.mp4", params="keyint=infinite")
    vfr = [i * 10 if i < 100 else 1000 + (i - 100) * 200 for i in range(N)]  # 100 fps, then 5 fps
    clip("vfr.mp4", ms=vfr)
    clip("vfr.mkv", ms=vfr)
    clip("duplicate_pts.mkv", ms=[i // 2 * 80 for i in range(N)], params="bframes=0")
    clip("vp9.webm", codec="libvpx-vp9")
    clip("no_duration.webm", codec="libvpx", fmt="webm", pipe=True, mux={"live": "1"})
    clip("no_duration.mkv", fmt="matroska", pipe=True, mux={"live": "1"})
    clip("raw.h264", fmt="h264")
    clip("mpeg4_bframes.avi", codec="mpeg4")
    clip("h264_bframes.avi")
    clip("mpeg2.mpg", codec="mpeg2video", fmt="vob")
    clip("h264.flv")
    clip("audio_longer.mp4", audio=10)
    clip("audio_longer.mkv", audio=10)
    for angle in (90, 180, 270):
        clip(f"rotate_{angle}.mp4", rotate=angle)
    clip("rotate_90.mkv", rotate=90)
    clip("width_not_multiple_of_8.mp4", size=(170, 126))
    for matrix in ("bt601", "bt709"):
        for full in (False, True):
            clip(
                f"{matrix}_{'full' if full else 'limited'}.mp4", matrix=matrix, full=full, tag=True
            )
    clip("bt709_full_vp9.webm", codec="libvpx-vp9", matrix="bt709", full=True, tag=True)
    for n in (1, 2, 3):
        clip(f"frames_{n}.mp4", range(n))
    _add_video(corpus, "latin1_title.mp4", _with_latin1_title)


def _add_rewritten(corpus):
    add = partial(_add_video, corpus)

    def remuxed(original="plain.mp4", **settings):
        return lambda path: remux(corpus(original), path, **settings)

    add("cut_edit_list.mp4", remuxed(first_packet=25, shift=-35 / FPS), range(35, N))
    add("start_10s.mp4", remuxed(shift=10))
    add("start_10s.mkv", remuxed(shift=10))
    add("start_1h.ts", remuxed(shift=3600))
    add("pts_wraps.ts", remuxed(shift=2**33 / 90000 - 3))
    add("cover_art.mp4", remuxed(cover=True))
    add("cover_art_first.mp4", _edited(corpus, "cover_art.mp4", _with_art_first))
    add("edit_list_trims_end.mp4", _edited(corpus, "plain.mp4", _trimmed), range(100))
    add("starts_mid_gop.ts", remuxed(first_packet=10), range(25, N))

    add("pts_restart.ts", _joined({"codes": range(75)}, {"codes": range(75, N)}))
    small = {"codes": range(75), "ms": range(1000, 4000, 40)}
    large = {"codes": range(75, N), "ms": range(4000, 7000, 40), "size": (320, 240)}
    add("resolution_change.ts", _joined(small, large))
    add("resolution_change.mkv", remuxed("resolution_change.ts", shift=-1))

    add("really_mkv.mp4", _edited(corpus, "plain.mkv"))
    for name in (
        "really_mp4.avi",
        "really_mp4.jpg",
        "no_extension",
        "with space.mp4",
        "cam1:12:30.mp4",
        "100%25 real%d.mp4",
        "视频 テスト.mp4",
        "what?#1.mp4",
    ):
        add(name, _edited(corpus, "plain.mp4"))


def _add_damaged(corpus):
    def add(label, original, damage):
        recipe = _edited(corpus, original, damage)
        _add_video(corpus, f"{label}_{original}", recipe, kind="damaged")

    for name in ("faststart.mp4", "fragmented.mp4", "plain.mkv", "mpegts.ts"):
        add("cut50", name, _first_half)
        add("cut90", name, lambda data: data[: len(data) * 90 // 100])
    for name in ("faststart.mp4", "plain.mkv", "mpegts.ts"):
        add("zeroed", name, _with_a_hole)
    # A pre-allocated download that stopped half way.
    add("zero_tail", "faststart.mp4", lambda data: _first_half(data).ljust(len(data), b"\0"))


def _add_unreadable(corpus):
    add = partial(_add_video, corpus, codes=(), kind="unreadable")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 1048576\n"
    page = b"<html><head><title>403 Forbidden</title></head><body>Forbidden</body></html>"
    add(
        "moov_missing.mp4",
        _edited(corpus, "plain.mp4", lambda data: data[: data.rindex(b"moov") - 4]),
    )
    add("empty.mp4", lambda _: b"")
    add("lfs_pointer.mp4", lambda _: pointer % (b"0" * 64))
    add("html_error.mp4", lambda _: b"<!DOCTYPE html>\n%b\n" % page)
    add("audio_only.mp4", _write_sound)
    add("audio_with_cover.mp4", partial(_write_sound, cover=True))


def _encoded(path, **settings):
    encode(path, **settings)
    return path.read_bytes()


def _joined(*recordings):
    """A recipe for recordings that were joined with `cat`."""
    return lambda path: b"".join(_encoded(path, **settings) for settings in recordings)


def _with_latin1_title(path):
    return _encoded(path, title="cafX!").replace(b"cafX!", b"caf\xe9!")


def _with_art_first(data):
    """The muxer puts the art (udta) after the tracks. Some taggers put it first, as stream 0."""
    *before, moov = (box for _, box in boxes(data))
    inner = sorted(boxes(moov[8:]), key=lambda box: {b"mvhd": 0, b"udta": 1}.get(box[0], 2))
    return b"".join([*before, moov[:8], *(box for _, box in inner)])


def _trimmed(data):
    """The edit list ends at 4 s although 6 s of samples are stored, as a phone trims."""
    at = data.rindex(b"elst") + 12
    scale = struct.unpack_from(">I", data, data.rindex(b"mvhd") + 16)[0]
    return data[:at] + struct.pack(">I", 4 * scale) + data[at + 4 :]


def _first_half(data):
    return data[: len(data) // 2]


def _with_a_hole(data):
    middle = len(data) // 2
    return data[:middle] + bytes(4096) + data[middle + 4096 :]


def _write_sound(path, cover=False):
    with av.open(str(path), "w") as out:
        sound = out.add_stream("aac", rate=16000, layout="mono")
        if cover:
            art = add_cover(out)
            out.mux(
                art.encode(av.VideoFrame.from_ndarray(draw(999), format="rgb24")) + art.encode()
            )
        add_audio(out, sound, 2)


def images(folder):
    corpus = Corpus(folder)

    def add(name, recipe, kind, whole=None):
        corpus.add(name, recipe, kind=kind, whole=whole)

    def cut(whole, end):
        return _edited(corpus, whole, lambda data: data[:end])

    for whole, settings in (
        ("baseline.jpg", {"quality": 90}),
        ("progressive.jpg", {"quality": 90, "progressive": True}),
        ("plain.png", {}),
        ("plain.webp", {}),
    ):
        add(whole, partial(_write_picture, **settings), "valid")
        add(f"cut_2_{whole}", cut(whole, -2), "damaged", whole)
        add(f"cut_17_{whole}", cut(whole, -17), "damaged", whole)
        add(f"cut_half_{whole}", _edited(corpus, whole, _first_half), "damaged", whole)
        add(f"cut_header_{whole}", cut(whole, 100 if whole.endswith("jpg") else 20), "unreadable")
    add("really_png.jpg", _edited(corpus, "plain.png"), "valid")
    add("图 100%:a.jpg", _edited(corpus, "baseline.jpg"), "valid")
    add("empty.jpg", lambda _: b"", "unreadable")
    add("html_error.jpg", lambda _: b"<!DOCTYPE html><html><body>404</body></html>", "unreadable")
    return corpus


def _write_picture(path, **settings):
    noise = np.random.default_rng(1).integers(-12, 13, (240, 320, 3))
    pixels = (draw(341, 320, 240) + noise).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(path, **settings)

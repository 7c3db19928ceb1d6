"""81 videos and 24 images in the awkward shapes people really have, and the truth about each.

kind    valid | damaged (some frames survive) | unreadable (an error is the right answer)
codes   bar codes in display order (damaged files: those of the intact original)
times   display time of each, in seconds from the first
size    upright [width, height] of the first frame
"""

import struct

import av
import numpy as np
from PIL import Image

from tests.support.barcode import draw
from tests.support.encoding import FPS, N, add_audio, add_cover, boxes, encode, remux


def make_videos(d):
    manifest = {}

    def note(name, codes=range(N), kind="valid", ms=None, size=(160, 120)):
        codes = list(codes)
        times = [(t - ms[0]) / 1000 for t in ms] if ms else [i / FPS for i in range(len(codes))]
        manifest[name] = {"kind": kind, "codes": codes, "times": times, "size": list(size)}
        return d / name

    def clip(name, codes=range(N), **kw):
        encode(note(name, codes, ms=kw.get("ms"), size=kw.get("size", (160, 120))), codes, **kw)
        return (d / name).read_bytes()

    def scratch(suffix, *a, **kw):
        tmp = d / f"_tmp{suffix}"
        encode(tmp, *a, **kw)
        data = tmp.read_bytes()
        tmp.unlink()
        return data

    plain = clip("plain.mp4")
    fast = clip("faststart.mp4", mux={"movflags": "faststart"})
    mkv, ts = clip("plain.mkv"), clip("mpegts.ts")
    fragmented = clip(
        "fragmented.mp4", mux={"movflags": "frag_keyframe+empty_moov+default_base_moof"}
    )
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
    tagged = scratch(".mp4", title="cafX!")
    note("latin1_title.mp4").write_bytes(tagged.replace(b"cafX!", b"caf\xe9!"))

    src = d / "plain.mp4"
    remux(src, note("cut_edit_list.mp4", range(35, N)), first_packet=25, shift=-35 / FPS)
    remux(src, note("start_10s.mp4"), shift=10)
    remux(src, note("start_10s.mkv"), shift=10)
    remux(src, note("start_1h.ts"), shift=3600)
    remux(src, note("pts_wraps.ts"), shift=2**33 / 90000 - 3)
    remux(src, note("cover_art.mp4"), cover=True)
    # The muxer puts the art (udta) after the tracks; some taggers put it first, making it stream 0.
    top = boxes((d / "cover_art.mp4").read_bytes())
    moov = top[-1][1]
    inner = sorted(boxes(moov[8:]), key=lambda b: {b"mvhd": 0, b"udta": 1}.get(b[0], 2))
    note("cover_art_first.mp4").write_bytes(
        b"".join(b for _, b in top[:-1]) + moov[:8] + b"".join(b for _, b in inner)
    )
    # The edit list ends at 4 s although 6 s of samples are stored (trimmed on a phone).
    at = plain.rindex(b"elst") + 12
    scale = struct.unpack_from(">I", plain, plain.rindex(b"mvhd") + 16)[0]
    note("edit_list_trims_end.mp4", range(100)).write_bytes(
        plain[:at] + struct.pack(">I", 4 * scale) + plain[at + 4 :]
    )
    remux(src, note("starts_mid_gop.ts", range(25, N)), first_packet=10)

    # Two recordings joined with `cat`.
    first = scratch(".ts", range(75))
    note("pts_restart.ts").write_bytes(first + scratch(".ts", range(75, N)))
    later = [3000 + 40 * i for i in range(75)]
    halves = [
        scratch(".ts", range(75), ms=[1000 + 40 * i for i in range(75)]),
        scratch(".ts", range(75, N), ms=[t + 1000 for t in later], size=(320, 240)),
    ]
    note("resolution_change.ts").write_bytes(b"".join(halves))
    remux(d / "resolution_change.ts", note("resolution_change.mkv"), shift=-1)

    note("really_mkv.mp4").write_bytes(mkv)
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
        note(name).write_bytes(plain)

    for name, data in (
        ("faststart.mp4", fast),
        ("fragmented.mp4", fragmented),
        ("plain.mkv", mkv),
        ("mpegts.ts", ts),
    ):
        for percent in (50, 90):
            note(f"cut{percent}_{name}", kind="damaged").write_bytes(
                data[: len(data) * percent // 100]
            )
    for name, data in (("faststart.mp4", fast), ("plain.mkv", mkv), ("mpegts.ts", ts)):
        mid = len(data) // 2
        note(f"zeroed_{name}", kind="damaged").write_bytes(
            data[:mid] + bytes(4096) + data[mid + 4096 :]
        )
    keep = len(fast) // 2  # a pre-allocated download that stopped half way
    note("zero_tail_faststart.mp4", kind="damaged").write_bytes(
        fast[:keep] + bytes(len(fast) - keep)
    )

    for name, data in {
        "moov_missing.mp4": plain[: plain.rindex(b"moov") - 4],
        "empty.mp4": b"",
        "lfs_pointer.mp4": b"version https://git-lfs.github.com/spec/v1\noid sha256:"
        + b"0" * 64
        + b"\nsize 1048576\n",
        "html_error.mp4": b"<!DOCTYPE html>\n<html><head><title>403 Forbidden</title>"
        b"</head><body>Forbidden</body></html>\n",
    }.items():
        note(name, (), "unreadable").write_bytes(data)
    for name, cover in (("audio_only.mp4", False), ("audio_with_cover.mp4", True)):
        with av.open(str(note(name, (), "unreadable")), "w") as out:
            sound = out.add_stream("aac", rate=16000, layout="mono")
            if cover:
                art = add_cover(out)
                out.mux(
                    art.encode(av.VideoFrame.from_ndarray(draw(999), format="rgb24")) + art.encode()
                )
            add_audio(out, sound, 2)
    return manifest


def make_images(d):
    manifest = {}
    noise = np.random.default_rng(1).integers(-12, 13, (240, 320, 3))
    picture = Image.fromarray((draw(341, 320, 240) + noise).clip(0, 255).astype(np.uint8))

    def put(name, data, kind, whole=None):
        (d / name).write_bytes(data)
        manifest[name] = {"kind": kind, "whole": whole}

    for whole, kw in (
        ("baseline.jpg", {"quality": 90}),
        ("progressive.jpg", {"quality": 90, "progressive": True}),
        ("plain.png", {}),
        ("plain.webp", {}),
    ):
        picture.save(d / whole, **kw)
        data = (d / whole).read_bytes()
        put(whole, data, "valid")
        for label, end in (("2", -2), ("17", -17), ("half", len(data) // 2)):
            put(f"cut_{label}_{whole}", data[:end], "damaged", whole)
        put(f"cut_header_{whole}", data[: 100 if whole.endswith("jpg") else 20], "unreadable")
    put("really_png.jpg", (d / "plain.png").read_bytes(), "valid")
    put("图 100%:a.jpg", (d / "baseline.jpg").read_bytes(), "valid")
    put("empty.jpg", b"", "unreadable")
    put("html_error.jpg", b"<!DOCTYPE html><html><body>404</body></html>", "unreadable")
    return manifest

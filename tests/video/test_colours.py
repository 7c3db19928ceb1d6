"""Every PyAV release converts to the same RGB."""

import platform
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import av
import numpy as np
import pytest

import qwen_vl_safe as safe

BT709, UNSPECIFIED, BT601, BT2020, BT2020_CL = 1, 2, 6, 9, 10
LIMITED, FULL = 1, 2
# Pixel format, height, matrix, range and chroma location, to the checksum of PyAV 18's `reformat`.
CHECKSUMS = {
    ("yuv420p", 48, BT709, LIMITED, "left"): 0xB65DCA47,
    ("yuv420p", 48, BT709, FULL, "left"): 0xF4A72E9D,
    ("yuv420p", 48, BT601, FULL, "center"): 0xA62BF5C9,
    ("yuv420p", 47, UNSPECIFIED, LIMITED, "left"): 0x63B8ACF3,
    ("yuv422p", 48, BT709, LIMITED, "left"): 0x6B2CA61E,
    ("yuv444p", 48, BT709, FULL, "left"): 0xA38E8E77,
    ("yuv420p10le", 48, BT2020, LIMITED, "left"): 0xC45E52AD,
    ("yuv420p10le", 48, BT2020, LIMITED, "topleft"): 0x6A130845,
}


def write_noise(path, pixel_format, height, matrix, levels, location):
    """Losslessly, so that every encoder release stores the same samples."""
    frame = av.VideoFrame(64, height, pixel_format)
    dtype, top = (np.uint16, 1024) if "10" in pixel_format else (np.uint8, 256)
    for number, plane in enumerate(frame.planes):
        rows = np.zeros((plane.height, plane.line_size // dtype().itemsize), dtype)
        steps = np.arange(plane.height * plane.width).reshape(plane.height, plane.width)
        rows[:, : plane.width] = (steps * steps * 37 + number * 91) % top
        plane.update(rows)
    with av.open(str(path), "w") as out:
        stream = out.add_stream("ffv1", rate=25, options={"chroma_sample_location": location})
        stream.width, stream.height, stream.pix_fmt = 64, height, pixel_format
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, levels
        out.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.skipif(platform.machine() != "x86_64", reason="swscale rounds otherwise elsewhere")
@pytest.mark.parametrize("case", CHECKSUMS, ids=str)
def test_the_bits_of_pyav_18(tmp_path, case):
    frames = safe.fetch_frames(write_noise(tmp_path / "noise.mkv", *case), [0])
    assert zlib.crc32(frames.data[0].permute(1, 2, 0).contiguous().numpy()) == CHECKSUMS[case]


def test_a_matrix_that_swscale_refuses(tmp_path):
    clips = [
        write_noise(tmp_path / f"{matrix}.mkv", "yuv420p", 48, matrix, LIMITED, "left")
        for matrix in (BT2020, BT2020_CL)
    ]
    plain, refused = (
        safe.fetch_frames(clip, [0], options=safe.Options(backends="pyav")) for clip in clips
    )
    assert plain.data.equal(refused.data)


def test_a_video_keeps_its_colours_whichever_was_read_before(tmp_path):
    """Each thread keeps a converter. 5 is the name for BT.601 that old PyAV takes for "as is"."""
    kinds = [(BT709, LIMITED), (5, LIMITED), (BT709, FULL), (5, FULL), (UNSPECIFIED, LIMITED)]
    clips = [
        write_noise(tmp_path / f"{number}.mkv", "yuv420p", 48, *kind, "left")
        for number, kind in enumerate(kinds)
    ]

    def read(clip):
        return safe.fetch_frames(clip, [0], options=safe.Options(threads=1)).data

    for before, clip in permutations(clips, 2):
        with ThreadPoolExecutor(1) as new_thread:
            alone = new_thread.submit(read, clip).result()
        read(before)
        assert read(clip).equal(alone)

"""Small generated media for the examples."""

import io

from PIL import Image

from qwen_vl_safe._cli.bench import (
    synthetic,  # private: a program of your own would bring its own media
)
from qwen_vl_safe._request.geometry import Size

SIZE = Size(180, 320)


def write_clip(path, seconds=4):
    synthetic.encode(path, synthetic.footage(SIZE, 25 * seconds), settings={"g": "25"})
    return path


def jpeg_frames(count):
    frames = []
    for pixels in list(synthetic.footage(SIZE, 10 * count))[::10]:
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
        frames.append(buffer.getvalue())
    return frames

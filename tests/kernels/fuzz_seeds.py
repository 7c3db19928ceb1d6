"""Writes sound JPEGs in the form that fuzz_jpeg.c reads.

python -m tests.kernels.fuzz_seeds FOLDER
"""

import io
import random
import sys
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from qwen_vl_safe._kernels.jpeg import baseline_jpeg
from tests.kernels.pictures import content


def seeds():
    chance = random.Random(0)
    for kind, sampling, interval in product(("noise", "extremes", "ramps"), range(3), (0, 1, 3)):
        height, width = chance.randint(1, 40), chance.randint(5, 40)
        Image.fromarray(content(kind, height, width)).save(
            file := io.BytesIO(),
            "JPEG",
            quality=chance.randint(1, 100),
            subsampling=sampling,
            optimize=chance.random() < 0.5,
            restart_marker_blocks=interval,
        )
        jpeg = baseline_jpeg(file.getvalue())
        if not jpeg.decode_into(np.empty((height, width, 3), np.uint8)):
            sys.exit("the JPEG kernel declines a sound file here, so there is nothing to fuzz")
        resized = chance.randrange(40), chance.randrange(40)
        sizes = bytes((height - 1, width - 1, *resized, sampling, interval, chance.randrange(2)))
        tables = (*jpeg.scan.luma, *jpeg.scan.cb, *jpeg.scan.cr)
        with_lengths = b"".join(len(table).to_bytes(2, "big") + table for table in tables)
        yield sizes + with_lengths + jpeg.data[jpeg.scan.start :]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    for number, seed in enumerate(seeds()):
        (folder / str(number)).write_bytes(seed)

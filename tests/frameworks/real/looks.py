"""Videos whose stored pixels are not what a player shows."""

import av
import numpy as np

import qwen_vl_safe as safe
from tests.loader.test_appearance import write
from tests.support.barcode import draw


def plant(folder):
    """The first frame of each as it is displayed, by its path."""
    clear = np.dstack([draw(1), np.zeros((120, 160), np.uint8)])
    clear[40:80, :, 3] = 255
    tags = {"color_trc": 18, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    hlg = av.VideoFrame.from_ndarray(draw(1), format="rgb24")
    paths = [
        write(folder / "hlg.mkv", "ffv1", "yuv420p10le", hlg, **tags),
        write(folder / "clear.mov", "qtrle", "argb", av.VideoFrame.from_ndarray(clear, "rgba")),
    ]
    displayed = {str(path): _first_frame(path, "displayed") for path in paths}
    for path, frame in displayed.items():
        assert np.abs(frame - _first_frame(path, "stored").astype(int)).mean() > 5
    return displayed


def _first_frame(path, appearance):
    with safe.open_video(path, options=safe.Options(appearance=appearance)) as video:
        return video.read([0]).data[0].permute(1, 2, 0).numpy()

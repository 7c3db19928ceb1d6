import av
import numpy as np
import pytest


@pytest.fixture(scope="session")
def short_clips(tmp_path_factory):
    """Small enough to decode whole. At 2 fps they give even and odd numbers of frames."""
    folder, paths = tmp_path_factory.mktemp("short_clips"), []
    for frames, rate, width, height in [(9, 5, 320, 180), (14, 5, 64, 96), (22, 6, 200, 200)]:
        paths.append(str(folder / f"{frames}.mp4"))
        with av.open(paths[-1], "w") as file:
            stream = file.add_stream("libx264", rate=rate)
            stream.width, stream.height = width, height
            for index in range(frames):
                pixels = np.full((height, width, 3), 10 * index, np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(stream.encode())
    return paths

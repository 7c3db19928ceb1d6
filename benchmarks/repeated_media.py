"""The files that only the benchmark of repeated work needs."""

from __future__ import annotations

import io
import tarfile
import zipfile
from pathlib import Path

import av
import numpy as np

from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size

ROBOT_FPS, EPISODE_FRAMES = 30, 300
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def made(path: Path, write) -> Path:
    if not path.exists():
        print(f"Making {path}", flush=True)
        write(draft := path.with_stem("draft"))
        draft.rename(path)
    return path


def repeated(source: Path, path: Path, times: int, muxer: dict[str, str] | None = None) -> Path:
    """A stream copy of the source, so many times over, in the container that the name says."""

    def write(draft: Path) -> None:
        with av.open(str(draft), "w", container_options=muxer or {}) as out:
            for number in range(times):
                with av.open(str(source)) as clip:
                    video = clip.streams.video[0]
                    if not number:
                        stream = out.add_stream_from_template(video, opaque=True)
                    for packet in clip.demux(video):
                        if packet.size:
                            packet.pts += number * video.duration
                            packet.dts += number * video.duration
                            packet.stream = stream
                            out.mux(packet)

    return made(path, write)


def robot_video(folder: Path, frames: int) -> Path:
    """As LeRobot writes them: 640x480 AV1 with a keyframe every 2 frames."""

    def write(draft: Path) -> None:
        footage = synthetic.footage(Size(480, 640), EPISODE_FRAMES)
        synthetic.encode(draft, footage, ROBOT_FPS, "libsvtav1", {"g": "2", "crf": "30"})

    episode = made(folder / "episode.mp4", write)
    return repeated(episode, folder / f"robot_{frames}.mp4", frames // EPISODE_FRAMES)


def web_video(folder: Path, seconds: int) -> Path:
    """H.264 at 2.7 Mbit/s, with a keyframe every 3 s. Small frames of noise are cheap to decode."""

    def write(draft: Path) -> None:
        chance = np.random.default_rng(0)
        settings = {"preset": "ultrafast", "g": "90", "bf": "2", "sc_threshold": "0"}
        rate = dict.fromkeys(("b", "maxrate", "bufsize"), "2700k")
        with av.open(str(draft), "w") as out:
            stream = out.add_stream("libx264", rate=30, options=settings | rate)
            stream.width, stream.height = 192, 112
            for _ in range(30 * 20):
                pixels = chance.integers(0, 256, (112, 192, 3), np.uint8)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            out.mux(stream.encode())

    return repeated(made(folder / "web.mp4", write), folder / f"web_{seconds}.mp4", seconds // 20)


def small_jpeg() -> bytes:
    synthetic.texture(Size(240, 320)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def archive(folder: Path, kind: str, members: int, images: int | None = None) -> Path:
    """To spare the disk, only so many of the members, evenly spread, need be images."""

    def write(draft: Path) -> None:
        jpeg, step = small_jpeg(), members // (images or members)
        with zipfile.ZipFile(draft, "w") if kind == "zip" else tarfile.open(draft, "w") as out:
            for number in range(members):
                data = b"" if number % step else jpeg
                if kind == "zip":
                    out.writestr(f"{number}.jpg", data)
                else:
                    (info := tarfile.TarInfo(f"{number}.jpg")).size = len(data)
                    out.addfile(info, io.BytesIO(data))

    return made(folder / f"members_{members}_{images or members}.{kind}", write)

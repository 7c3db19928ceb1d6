"""The files that only the benchmark of repeated work needs."""

from __future__ import annotations

import io
import tarfile
import zipfile
from pathlib import Path

import av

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


def small_jpeg() -> bytes:
    synthetic.texture(Size(240, 320)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def archive(folder: Path, kind: str, members: int) -> Path:
    def write(draft: Path) -> None:
        data = small_jpeg()
        with zipfile.ZipFile(draft, "w") if kind == "zip" else tarfile.open(draft, "w") as out:
            for number in range(members):
                if kind == "zip":
                    out.writestr(f"{number}.jpg", data)
                else:
                    (info := tarfile.TarInfo(f"{number}.jpg")).size = len(data)
                    out.addfile(info, io.BytesIO(data))

    return made(folder / f"members_{members}.{kind}", write)

"""The suite's media, encoded once from real or generated footage and then kept."""

from __future__ import annotations

import base64
import inspect
import io
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.photos import nearest_photo
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._cli.bench.workload import Workload
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

FPS = 25
P360, P720, P1080 = Size(360, 640), Size(720, 1280), Size(1080, 1920)
WEB_PHOTO, CAMERA_PHOTO = Size(427, 640), Size(3000, 4000)
SMALL = {"nframes": 32, "max_pixels": 307_200}
MOST_FOOTAGE_FRAMES = 250

# File: size, seconds, encoder and settings. Without ``g``, keyframes come at the encoder's default.
CLIPS = {
    "h264_720p.mp4": (P720, 20, "libx264", {}),
    "h264_720p_keyframes_3s.mp4": (P720, 20, "libx264", {"g": str(3 * FPS)}),
    "h264_360p.mp4": (P360, 60, "libx264", {}),
    "h264_1080p.mp4": (P1080, 10, "libx264", {"bf": "0"}),
    "hevc_720p.mp4": (P720, 20, "libx265", {"preset": "fast", "x265-params": "log-level=none"}),
    "av1_720p.mp4": (P720, 20, "libsvtav1", {"preset": "8"}),
    "vp9_720p.webm": (P720, 20, "libvpx-vp9", {"crf": "32", "b": "0", "cpu-used": "4"}),
}
H264 = ("720p H.264", "720p H.264, 32 small frames", "360p H.264", "1080p H.264, no B-frames")
OTHER_CODECS = ("720p HEVC", "720p AV1", "720p VP9")
LISTS = ("32 JPEGs", "32 JPEGs, small frames")
SHORT = (*H264, *OTHER_CODECS)
PHOTOS = ("0.3-megapixel photo", "2-megapixel photo", "12-megapixel photo")
PROGRESSIVE, GREY = "Progressive photo", "Grey photo"
# For each: about its size, its mode, and whether it is progressive.
PHOTO_KINDS = {
    PHOTOS[0]: (WEB_PHOTO, "RGB", False),
    PHOTOS[1]: (P1080, "RGB", False),
    PHOTOS[2]: (CAMERA_PHOTO, "RGB", False),
    PROGRESSIVE: (P1080, "RGB", True),
    GREY: (WEB_PHOTO, "L", False),
}
LONG, SCREENSHOT = "10 minutes, 32 frames", "1080p PNG screenshot"
RANGES = ("5 s of 1 minute", "5 s of 10 minutes")


def make_processor():
    from examples import tiny_qwen

    processor = tiny_qwen.make_processor("Qwen3VL")
    # The class's own limit is a megapixel, which prepare_inputs would heed and upstream would not.
    processor.image_processor = type(processor.image_processor)(
        patch_size=16, min_pixels=4 * 32 * 32, max_pixels=16384 * 32 * 32
    )
    return processor


class Media:
    def __init__(self, folder: Path, footage: Path | None, photos: Path | None = None) -> None:
        self._photos = photos
        self._folder, self._footage = folder / (footage.stem if footage else "generated"), footage
        self._folder.mkdir(parents=True, exist_ok=True)

    def workloads(self) -> dict[str, Workload]:
        frames = [self._base64(pixels) for pixels in islice(self._frames(P720), 0, 128, 4)]
        five_seconds = {"video_start": 22.0, "video_end": 27.0}
        parts = {
            H264[0]: {"video": self._clip("h264_720p.mp4")},
            H264[1]: {"video": self._clip("h264_720p.mp4"), **SMALL},
            H264[2]: {"video": self._clip("h264_360p.mp4")},
            H264[3]: {"video": self._clip("h264_1080p.mp4")},
            OTHER_CODECS[0]: {"video": self._clip("hevc_720p.mp4")},
            OTHER_CODECS[1]: {"video": self._clip("av1_720p.mp4")},
            OTHER_CODECS[2]: {"video": self._clip("vp9_720p.webm")},
            LONG: {"video": self._looped(30), "nframes": 32},
            LISTS[0]: {"video": frames},
            LISTS[1]: {"video": frames, "max_pixels": SMALL["max_pixels"]},
            **{name: {"image": self.photo(name)} for name in PHOTO_KINDS},
            SCREENSHOT: {"image": self.screenshot()},
            RANGES[0]: {"video": self._looped(3), **five_seconds},
            RANGES[1]: {"video": self._looped(30), **five_seconds},
        }
        parts[PHOTOS[2]]["max_pixels"] = 1_000_000
        return {name: Workload(name, part, 16) for name, part in parts.items()}

    @cached_property
    def _source(self) -> list[Image.Image]:
        if self._footage is None:
            return [Image.fromarray(each) for each in synthetic.footage(P720, MOST_FOOTAGE_FRAMES)]
        with av.open(str(self._footage)) as container:
            return [f.to_image() for f in islice(container.decode(video=0), MOST_FOOTAGE_FRAMES)]

    def _frames(self, size: Size) -> Iterator[Pixels]:
        """Forwards and backwards without end, so that no cut makes a keyframe."""
        for image in cycle(self._source + self._source[-2:0:-1]):
            yield np.asarray(image.resize(size[::-1]))

    def _cached(self, name: str, write: Callable[[Path], None]) -> str:
        path = self._folder / name
        if not path.exists():
            print(f"Making {path}", flush=True)
            write(draft := path.with_stem("draft"))
            draft.rename(path)
        return str(path.absolute())

    def _clip(self, name: str) -> str:
        size, seconds, codec, settings = CLIPS[name]
        frames = islice(self._frames(size), seconds * FPS)
        return self._cached(name, lambda path: synthetic.encode(path, frames, FPS, codec, settings))

    def _looped(self, times: int, name: str = "h264_720p.mp4") -> str:
        def write(path: Path) -> None:
            with av.open(str(path), "w") as out:
                for number in range(times):
                    with av.open(self._clip(name)) as clip:
                        video = clip.streams.video[0]
                        stream = out.streams[0] if number else out.add_stream_from_template(video)
                        for packet in clip.demux(video):
                            if packet.size:
                                packet.pts += number * video.duration
                                packet.dts += number * video.duration
                                packet.stream = stream
                                out.mux(packet)

        return self._cached(f"{Path(name).stem}_x{times}.mp4", write)

    def photo(self, name: str) -> str:
        size, mode, is_progressive = PHOTO_KINDS[name]
        if self._photos is not None:
            return nearest_photo(self._photos, size, mode, is_progressive)

        def write(path: Path) -> None:
            # A mosaic of frames, because one enlarged frame would lack a photograph's fine detail.
            photo, frames = Image.new(mode, size[::-1]), islice(self._frames(P720), 0, None, 7)
            for top in range(0, size.height, P720.height):
                for left in range(0, size.width, P720.width):
                    photo.paste(Image.fromarray(next(frames)), (left, top))
            photo.save(path, quality=92, progressive=is_progressive)

        return self._cached(f"{name}.jpg", write)

    def screenshot(self) -> str:
        return self._cached("screenshot.png", self._screenshot)

    def _screenshot(self, path: Path) -> None:
        """A code editor beside a video player."""
        screen = Image.new("RGB", P1080[::-1], "white")
        draw, font = ImageDraw.Draw(screen), ImageFont.load_default(15)
        draw.rectangle((0, 0, P1080.width, 40), "#dde3ea")
        for number, line in enumerate(inspect.getsource(base64).splitlines()[:50]):
            draw.text((20, 56 + 20 * number), f"{number + 1:3}  {line}", "#203040", font)
        screen.paste(Image.fromarray(next(self._frames(P360))), (1200, 80))
        screen.save(path)

    @staticmethod
    def _base64(pixels: Pixels) -> str:
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

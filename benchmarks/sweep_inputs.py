"""The sweep's files: real ones where a folder holds one of the kind, and otherwise generated."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import av
from PIL import ExifTags, Image

from benchmarks import workloads
from benchmarks.repeated_media import made
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._ledger.ledger import Fault, Ledger
from qwen_vl_safe._request.geometry import Size
from tests.support import sounds

FURTHEST_AREA = 3  # a real file may be this many times larger or smaller than the one asked for
IMAGE_FORMATS = {".jpg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
LOOPED_S = 30


@dataclass
class Inputs:
    folder: Path
    real_folders: list[Path]

    @cached_property
    def processor(self):
        return workloads.make_processor()

    def _real(self, *suffixes: str) -> list[Path]:
        paths = (path for folder in self.real_folders for path in sorted(folder.iterdir()))
        return [path.absolute() for path in paths if path.suffix.lower() in suffixes]

    @cached_property
    def _real_images(self) -> list[tuple[Path, int, tuple]]:
        """Each with its area and kind. Upstream would not turn a photo, so all are upright."""
        found = []
        for path in self._real(".jpeg", *IMAGE_FORMATS):
            with Image.open(path) as image:
                is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
                if is_upright and not getattr(image, "is_animated", False):
                    found.append((path, image.width * image.height, (image.format, image.mode)))
        return found

    @cached_property
    def _real_videos(self) -> list[tuple[Path, int]]:
        found = []
        for path in self._real(".mp4"):
            with av.open(str(path)) as container:
                video, *others = container.streams.video
                if not others and (video.codec.name, video.pix_fmt) == ("h264", "yuv420p"):
                    found.append((path, video.width * video.height * video.frames))
        return found

    def _nearest(self, real: Iterable[tuple[Path, int]], area: int, name: str, write) -> str:
        distances = [(max(own / area, area / own), path) for path, own in real if own]
        if distances and min(distances)[0] <= FURTHEST_AREA:
            return str(min(distances)[1])
        return self._made(name, write)

    def _made(self, name: str, write: Callable[[Path], object]) -> str:
        return str(made(self.folder / name, write))

    def image(self, size: Size, suffix: str = ".jpg", mode: str = "RGB") -> str:
        def write(draft: Path) -> None:
            synthetic.texture(size, seed=7).convert(mode).save(draft)

        wanted = IMAGE_FORMATS[suffix], mode
        real = [(path, area) for path, area, kind in self._real_images if kind == wanted]
        name = f"{size.width}x{size.height}_{mode}{suffix}"
        return self._nearest(real, size.width * size.height, name, write)

    def video(self, size: Size, frames: int) -> str:
        def write(draft: Path) -> None:
            synthetic.encode(draft, synthetic.footage(size, frames), settings={"preset": "fast"})

        name = f"{size.width}x{size.height}x{frames}.mp4"
        return self._nearest(self._real_videos, size.width * size.height * frames, name, write)

    def sound(self, name: str, seconds: int) -> str:
        """A file of the tests' tables. A long one repeats a stretch, which spares the encoder."""

        def write(draft: Path) -> None:
            if seconds > LOOPED_S:
                looped = ["-stream_loop", str(seconds // LOOPED_S - 1)]
                source = ["-i", self.sound(name, LOOPED_S)]
                codec = ["-c", "copy"] if draft.suffix != ".flac" else []  # it numbers its frames
                subprocess.run(
                    ["ffmpeg", "-v", "error", *looped, *source, *codec, draft], check=True
                )
            elif name in sounds.VIDEOS:
                sounds.write(draft, *sounds.VIDEOS[name], seconds=seconds, picture_from=0)
            elif name in sounds.FILES:
                sounds.write(draft, *sounds.FILES[name], seconds=seconds)
            else:
                _, codec, rate, layout, *bits = sounds.FORMATS[name]
                settings = ["-c:a", codec, "-ar", str(rate), "-ch_layout", layout]
                settings += [f"{word}" for each in bits for word in ("-b:a", each)]
                source = ["-i", self.sound("stereo.wav", seconds)]
                subprocess.run(["ffmpeg", "-v", "error", *source, *settings, draft], check=True)

        if seconds > LOOPED_S:
            self.sound(name, LOOPED_S)
        return self._made(f"{seconds}s_{name}", write)

    def dataset(self, records: int, image: str) -> str:
        """Each record has a file of its own, so that none is checked for another."""
        name = f"{Path(image).stem}_{records}"

        def write(draft: Path) -> None:
            (copies := self.folder / name).mkdir(exist_ok=True)
            with draft.open("w") as out:
                for number in range(records):
                    copy = shutil.copyfile(image, copies / f"{number}{Path(image).suffix}")
                    messages = conversation({"type": "image", "image": str(copy)})
                    print(json.dumps({"messages": messages}), file=out)

        return self._made(f"{name}.jsonl", write)

    def ledger(self, skips: int) -> str:
        def write(draft: Path) -> None:
            draft.mkdir()
            ledger = Ledger(draft)
            for number in range(skips):
                fault = Fault("MediaNotFoundError", f"{number}.jpg", "no such file", 1.0)
                ledger.write(event="skip", record=number, record_id=None, **fault.fields())

        return self._made(f"ledger_{skips}", write)

    def cache(self, clips: int) -> str:
        import qwen_vl_safe as safe

        def write(draft: Path) -> None:
            video = self.video(Size(64, 64), 8)
            options = safe.Options(cache_dir=draft, reuse_bytes=0)
            for number in range(clips):
                part = {"video": video, "nframes": 2, "min_pixels": 784, "max_pixels": 784 + number}
                safe.fetch_video(part, options=options)

        return self._made(f"cache_{clips}", write)


def conversation(*parts: dict) -> list[dict]:
    question = {"type": "text", "text": "What is shown here, and where might it be?"}
    answer = {"type": "text", "text": "A street with shops, perhaps in a town by the sea."}
    return [
        {"role": "user", "content": [*parts, question]},
        {"role": "assistant", "content": [answer]},
    ]

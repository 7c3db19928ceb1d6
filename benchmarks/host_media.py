"""The records and the model of ``benchmarks.hosts``. Files that exist are kept."""

import random
import runpy
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from benchmarks.photos import nearest_photo
from benchmarks.repeated_media import made
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._request.geometry import Size

WEB_SIZES = (Size(480, 640), Size(640, 427), Size(375, 500), Size(768, 1024), Size(800, 1200))
PHOTO, SCREEN, CLIP = Size(3024, 4032), Size(1080, 1920), Size(720, 1280)
ROBOT_CAMERAS, ROBOT_FRAMES = ("front", "wrist"), 90
# Qwen's special tokens, at their released numbers, which two of the trainers have built in.
FIRST_SPECIAL = 151_643
SPECIALS = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start "
    "quad_end vision_start vision_end vision_pad image_pad video_pad"
)


def jpeg_form(kind, number):
    """Its size, and whether it is progressive."""
    if kind == "photos":
        return PHOTO, False
    return (SCREEN, True) if number >= 10 else (WEB_SIZES[number % len(WEB_SIZES)], False)


def web_jpeg(path, number):
    size, is_progressive = jpeg_form("web", number)
    synthetic.texture(size, number).save(path, quality=85, progressive=is_progressive)


def phone_photo(path, number):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6 if number == 1 else 1
    synthetic.texture(PHOTO, number).save(path, quality=92, exif=exif)


def screenshot(path, number):
    chance, image = random.Random(number), Image.new("RGB", SCREEN[::-1], "white")
    image.paste(synthetic.texture(Size(400, 600), number), (1250, 100))
    for top in range(20, SCREEN.height, 18):
        line = "".join(chance.choices("etaoin shrdlu", k=220))
        ImageDraw.Draw(image).text((30, top), line, fill="black")
    image.convert("RGBA" if number == 1 else "RGB").save(path)


def clip(path, number):
    frames = synthetic.footage(CLIP, 100 + 50 * number)
    synthetic.encode(path, frames, settings={"preset": "veryfast"})


# For each kind: how many of the 20 records it has, its suffix, and what writes one.
MIX = {
    "web": (12, "jpg", web_jpeg),
    "photos": (3, "jpg", phone_photo),
    "screenshots": (3, "png", screenshot),
    "clips": (2, "mp4", clip),
}


def records(folder, kinds, photos):
    """The JPEGs come from the folder ``photos`` if there is one. All else is generated."""
    paths = []
    for kind in kinds:
        count, suffix, write = MIX[kind]
        for number in range(count):
            if photos and suffix == "jpg":
                size, is_progressive = jpeg_form(kind, number)
                paths.append(nearest_photo(photos, size, "RGB", is_progressive, taken=paths))
            else:
                path = folder / f"{kind}{number}.{suffix}"
                paths.append(str(made(path, partial(write, number=number))))
    random.Random(0).shuffle(paths)
    return paths


def write_model(folder):
    """In the trainer's own environment, so that its transformers can read the result."""
    import tokenizers
    import transformers

    tiny = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tiny_qwen.py"))
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"unused{number}" for number in range(len(pieces), FIRST_SPECIAL)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([f"<|{name}|>" for name in SPECIALS.split()])
    processor = tiny["make_processor"]()
    processor.tokenizer = transformers.Qwen2TokenizerFast(
        tokenizer_object=core, pad_token="<|endoftext|>", eos_token="<|im_end|>"
    )
    processor.save_pretrained(folder)
    tiny["make_model"](processor).save_pretrained(folder)


def write_robot_dataset(root):
    """By LeRobot itself: two cameras of 640x480 AV1."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    cameras = [f"observation.images.{name}" for name in ROBOT_CAMERAS]
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    action = {"dtype": "float32", "shape": (6,), "names": None}
    features = {**dict.fromkeys(cameras, video), "action": action}
    dataset = LeRobotDataset.create("me/robot", 30, features, root=root)
    for frame in synthetic.footage(Size(480, 640), ROBOT_FRAMES):
        pictures = dict(zip(cameras, (frame, frame[::-1].copy()), strict=True))
        dataset.add_frame({**pictures, "action": np.zeros(6, np.float32), "task": "Look."})
    with synthetic.keeping_scheduler():
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()

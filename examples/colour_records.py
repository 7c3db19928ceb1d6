"""A generated dataset in which only the pixels tell the answer, with some bad records."""

import json
import random

import av
import numpy as np
from PIL import Image

RECORDS = 480
COLOURS = {
    "ruby": (200, 30, 30),
    "lime": (30, 200, 30),
    "navy": (20, 20, 160),
    "gold": (220, 190, 20),
}
QUESTIONS = ("Colour?", "Which colour?", "What colour is it?", "Which colour do you see?")
PLANTED = {
    2: [],
    5: "cut.jpg",
    8: "missing.mp4",
    12: ["ruby.jpg", "cut.jpg"],
    17: "missing.jpg",
    20: "cut.mkv",
    26: "page.mp4",
    30: [],
}


def write_media(folder):
    noise = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        frames = (noise.integers(-20, 21, (20, 96, 96, 3)) + colour).astype(np.uint8)
        Image.fromarray(frames[0]).save(folder / f"{name}.jpg", quality=90)
        with av.open(str(folder / f"{name}.mkv"), "w") as file:
            stream = file.add_stream("mpeg4", rate=10, options={"qmin": "4", "qmax": "4"})
            stream.width = stream.height = 96
            for pixels in frames:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(stream.encode())
    for suffix in ("jpg", "mkv"):
        whole = (folder / f"ruby.{suffix}").read_bytes()
        (folder / f"cut.{suffix}").write_bytes(whole[: len(whole) * 3 // 4])
    (folder / "page.mp4").write_text("<html>403 Forbidden</html>")


def write_records(folder):
    """Writes train.jsonl, in ms-swift's layout, and its media.

    Even records hold a video and odd ones an image, but every seventh is text alone.
    """
    folder.mkdir(parents=True, exist_ok=True)
    write_media(folder)
    chance = random.Random(0)
    with (folder / "train.jsonl").open("w") as out:
        for index in range(RECORDS):
            kind, suffix = ("image", "jpg") if index % 2 else ("video", "mkv")
            colour = "ruby" if index in PLANTED else chance.choice(list(COLOURS))
            question, answer = f"<{kind}>{chance.choice(QUESTIONS)}", colour
            media = {f"{kind}s": [PLANTED.get(index, f"{colour}.{suffix}")]}
            if index % 7 == 0:
                question, answer, media = "Ready" + "?" * chance.randrange(1, 9), "yes", {}
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            out.write(json.dumps({"messages": messages, **media}) + "\n")

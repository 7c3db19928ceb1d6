"""Generated datasets in the layouts of five public ones. Only their pixels tell the answers."""

import io
import json
import random
import zipfile

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

MIX = """\
datasets:
  - {name: finevision, path: FineVision/colours, repeat: 0.5}
  - {name: onevision, path: "LLaVA-OneVision-Data/colours(cauldron)/*.parquet"}
  - {name: video, path: LLaVA-Video-178K/0_30_s_academic_v0_1, max_frames: 4}
  - {name: frames, path: ShareGPTVideo/sft.jsonl, root: ShareGPTVideo/train_300k}
  - {name: agent, path: agent/steps.jsonl, root: agent/screens.zip, repeat: 2}
"""
COLOURS = {
    "ruby": (200, 30, 30),
    "lime": (30, 200, 30),
    "navy": (20, 20, 160),
    "gold": (220, 190, 20),
}
QUESTIONS = ("Colour?", "Which colour?", "What colour is it?", "Which colour do you see?")
RATINGS = ("relevance", "visual_dependency", "image_correspondence", "formatting")
TOOL = {"name": "tap", "parameters": {"properties": {"on": {"type": "string"}}}}


class Draw:
    """Seeded questions, and media that are never twice the same."""

    def __init__(self, seed):
        self._chance, self._noise = random.Random(seed), np.random.default_rng(seed)

    def cases(self, count):
        for number in range(count):
            yield number, self._chance.choice(QUESTIONS), self._chance.choice(list(COLOURS))

    def pixels(self, colour):
        return (self._noise.integers(-20, 21, (96, 96, 3)) + COLOURS[colour]).astype(np.uint8)

    def jpeg(self, colour):
        Image.fromarray(self.pixels(colour)).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()

    def mp4(self, colour):
        with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
            stream = file.add_stream("mpeg4", rate=4)
            stream.width = stream.height = 96
            for _ in range(8):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(self.pixels(colour))))
            file.mux(stream.encode())
        return buffer.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def save_lines(path, rows):
    save(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def save_shards(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(2):
        shard = pa.Table.from_pylist(rows[number::2])
        pq.write_table(shard, folder / f"train-{number:05}-of-00002.parquet", row_group_size=100)


def llava_turns(question, answer):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def finevision(folder, draw, count):
    """Parquet shards that hold their images, with pairs of texts and no tag."""
    rows = [
        {
            "images": [{"bytes": draw.jpeg(colour), "path": None}],
            "texts": [{"user": question, "assistant": colour}],
            "source": "colours",
            **{f"{name}_ratings": [5] for name in RATINGS},
            **{f"{name}_min": 5 for name in RATINGS},
        }
        for _, question, colour in draw.cases(count)
    ]
    save_shards(folder / "colours", rows)


def onevision(folder, draw, count):
    """Parquet shards too. Some questions lack their tag, and some rows have no image."""
    rows = []
    for number, question, colour in draw.cases(count):
        image = {"bytes": draw.jpeg(colour), "path": f"{number}.jpg"}
        turns = llava_turns("<image>\n" * (number % 2) + question, colour)
        if number % 5 == 4:
            image, turns = None, llava_turns("Ready" + "?" * (number % 9), "yes")
        row = {"id": str(number), "image": image, "conversations": turns}
        rows.append({**row, "data_source": "colours(cauldron)"})
    save_shards(folder / "colours(cauldron)", rows)


def llava_video(folder, draw, count):
    """A JSON array beside the unpacked videos, whose tag is <image>."""
    subset, rows = "0_30_s_academic_v0_1", []
    for number, question, colour in draw.cases(count):
        video = f"academic_source/Charades/{number}.mp4"
        save(folder / subset / video, draw.mp4(colour))
        turns = llava_turns(f"<image>\n{question}", colour)
        row = {"id": str(number), "conversations": turns, "data_source": subset}
        rows.append({**row, "video": video})
    path = folder / subset / "0_30_s_academic_oe_v0_1_qa_processed.json"
    save(path, json.dumps(rows, indent=4).encode())


def frame_folders(folder, draw, count):
    """As in ShareGPTVideo, each video is a folder of frames."""
    rows = []
    for number, question, colour in draw.cases(count):
        video = f"v_{number}-Scene-001"
        for frame in range(1, 5):
            save(folder / "train_300k" / video / f"c01_{frame:04}.jpeg", draw.jpeg(colour))
        turns = llava_turns(f"<video>\n{question}", colour)
        rows.append({"id": f"{video}_0", "video": video, "conversations": turns})
    save_lines(folder / "sft.jsonl", rows)


def gui_agent(folder, draw, count):
    """ms-swift's layout for agents, in which a call is a turn. The screenshots stay zipped."""
    folder.mkdir(parents=True, exist_ok=True)
    tools, rows = json.dumps([{"type": "function", "function": TOOL}]), []
    with zipfile.ZipFile(folder / "screens.zip", "w") as screens:
        for number, _, colour in draw.cases(count):
            screens.writestr(f"{number}.jpg", draw.jpeg(colour))
            call = json.dumps({"name": "tap", "arguments": {"on": colour}})
            messages = [
                {"role": "user", "content": "<image>Tap it."},
                {"role": "tool_call", "content": call},
            ]
            rows.append({"tools": tools, "messages": messages, "images": [f"{number}.jpg"]})
    save_lines(folder / "steps.jsonl", rows)


def write_mix(folder, size, seed):
    """Writes the five datasets, and mix.yaml."""
    draw = Draw(seed)
    finevision(folder / "FineVision", draw, 2 * size)
    onevision(folder / "LLaVA-OneVision-Data", draw, size)
    llava_video(folder / "LLaVA-Video-178K", draw, size)
    frame_folders(folder / "ShareGPTVideo", draw, size)
    gui_agent(folder / "agent", draw, size // 4)
    (folder / "mix.yaml").write_text(MIX)


def spoil(folder):
    """Leaves what a download does: a missing video, an error page, and a frame that is cut off."""
    videos = folder / "LLaVA-Video-178K/0_30_s_academic_v0_1/academic_source/Charades"
    (videos / "3.mp4").unlink()
    (videos / "8.mp4").write_text("<html>403 Forbidden</html>")
    frame = folder / "ShareGPTVideo/train_300k/v_5-Scene-001/c01_0002.jpeg"
    frame.write_bytes(frame.read_bytes()[:2000])

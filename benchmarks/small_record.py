"""A small record in ``ChatDataset``: python -m benchmarks.small_record [--photos DIR]

The record has one JPEG of 500x375, a short question and a short answer. Upstream's side is
``process_vision_info``, the chat template and the processor, with no labels. Each figure is the
median CPU time of rounds in which the sides take turns, on one thread with warm memory.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import qwen_vl_utils
import torch
from PIL import Image

from benchmarks import targets, workloads
from qwen_vl_safe import ChatDataset, Options
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.worker import keep_memory_warm

QUESTION = "Describe what is in this picture, and tell where it may have been taken."
ANSWER = "A waterfall falls past a green cliff into a pool. It may be in Iceland."
RECORDS = 50


def milliseconds(load) -> float:
    began = time.process_time()
    for index in range(RECORDS):
        load(index)
    return 1000 * (time.process_time() - began) / RECORDS


def measure(photo: Path, rounds: int) -> dict[str, float]:
    processor = workloads.make_processor()
    parts = [{"type": "image", "image": str(photo)}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": ANSWER}]
    path = photo.with_suffix(".jsonl")
    path.write_text(f"{json.dumps({'messages': messages})}\n" * RECORDS)

    def upstream(_: int):
        images, _videos = qwen_vl_utils.process_vision_info(messages, image_patch_size=16)
        text = processor.apply_chat_template(messages, tokenize=False)
        return processor(text=[text], images=images, do_resize=False, return_tensors="pt")

    ours = partial(ChatDataset, path, processor, options=Options(threads=1, reuse_bytes=0))
    sides = {
        "upstream": upstream,
        "ChatDataset": ours().__getitem__,
        "with max_tokens": ours(max_tokens=4096).__getitem__,
    }
    for name, load in sides.items():
        sample = load(0)
        if not all(torch.equal(value, sample[key]) for key, value in upstream(0).items()):
            sys.exit(f"{name} does not give the same tensors")
    times = [{name: milliseconds(load) for name, load in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in sides}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs (default: generated)")
    parser.add_argument("--footage", type=Path, help="generate the photo from this video")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    media = workloads.Media(Path("build/bench-media"), arguments.footage, arguments.photos)
    torch.set_num_threads(1)
    keep_memory_warm(1 << 28)
    with tempfile.TemporaryDirectory() as folder:
        photo = Path(folder, "photo.jpg")
        with Image.open(media.photo(workloads.PHOTOS[0])) as image:
            image.resize((500, 375)).save(photo, quality=90)
        times = measure(photo, arguments.rounds)
    print(*(f"{name}: {each:.2f} ms" for name, each in times.items()), "", sep="\n")
    gain = times["upstream"] / times["ChatDataset"]
    cost = times["with max_tokens"] / times["ChatDataset"]
    verdicts = [
        targets.verdict("A small record, over upstream and the processor", 2.7, gain),
        targets.verdict("Its cost with max_tokens", 1.1, cost, "at most"),
    ]
    print(*table(targets.HEADING, verdicts), sep="\n")


if __name__ == "__main__":
    main()

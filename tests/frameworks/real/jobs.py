"""Datasets with planted faults for whole jobs under `run --skip`, and what must hold afterwards."""

import hashlib
import os
import shlex
import shutil
from collections import defaultdict
from importlib.metadata import version
from typing import NamedTuple

from tests.frameworks import media
from tests.frameworks.real.recipes import model_inputs, shell
from tests.support.encoding import encode

MARKERS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


class Record(NamedTuple):
    kind: str  # "image", "frames" or "video"
    source: object  # a path, or a list of them
    fate: str = "good"  # or the event that the ledger must have for it

    @property
    def tag(self):
        return "image" if self.kind == "image" else "video"


def plant(folder, *kinds):
    """The first two records are dead, and so is the last."""
    folder.mkdir()

    def path(name):
        return str(folder / name)

    def picture(code, suffix="jpg"):
        media.picture(code, (128, 96)).save(name := path(f"{code}.{suffix}"))
        return name

    (folder / "page.jpg").write_text("<html>Not found</html>")
    picture(3)
    media.cut(folder / "3.jpg", 0.8)
    encode(folder / "good.mp4", range(30), mux={"movflags": "faststart"})
    shutil.copy(folder / "good.mp4", folder / "zeroed.mp4")
    with (folder / "zeroed.mp4").open("r+b") as file:  # its header is whole, and its frames gone
        data = file.read()
        file.write(bytes(len(data) - file.seek(data.index(b"mdat") + 4)))
    records = [
        Record("image", path("missing.jpg"), "skip"),
        Record("image", path("page.jpg"), "skip"),
        Record("image", picture(1)),
        Record("image", picture(2, "png")),
        Record("frames", [picture(code) for code in range(10, 14)]),
        Record("frames", [], "skip"),
        Record("frames", [picture(20), path("lost.jpg"), picture(21), picture(22)], "repair"),
        Record("frames", [picture(30), picture(31), path("page.jpg"), picture(32)], "repair"),
        Record("video", path("good.mp4")),
        Record("video", path("zeroed.mp4"), "skip"),
        Record("image", path("3.jpg"), "repair"),
        Record("image", picture(4)),
        Record("image", picture(5)),
        Record("image", path("gone.png"), "skip"),
    ]
    return [record for record in records if record.kind in kinds]


def good(records):
    return [record for record in records if record.fate == "good"]


def tagged(record):
    """The layout that ms-swift and LLaMA-Factory share."""
    messages = [
        {"role": "user", "content": f"<{record.tag}>What is this?"},
        {"role": "assistant", "content": "Bars."},
    ]
    return {"messages": messages, "images": [], "videos": [], f"{record.tag}s": [record.source]}


def train(command, folder, model):
    """The inputs of each step. The overlay of an older framework stays on the path."""
    path = shlex.quote(os.environ.get("PYTHONPATH", ""))
    script = f"set -o pipefail; export PYTHONPATH=$PYTHONPATH:{path}; {command} 2>&1 | tee log"
    calls = model_inputs(script, folder, model)
    misfits = [line for line in (folder / "log").read_text().splitlines() if "not fit" in line]
    # The older trainers pin a transformers whose video loading we do not adapt. They do not use it.
    is_older = tuple(map(int, version("transformers").split(".")[:2])) < (4, 57)
    assert all(is_older and "(transformers.video_" in line for line in misfits), misfits
    return calls


def media_seen(calls):
    """A digest of the pixels of each image and video that the model was given."""
    return {
        hashlib.sha256(item.double().numpy().tobytes()).hexdigest()
        for call in calls
        for item in call["pixel_values"].split(call["grid_thw"].prod(1).tolist())
    }


def assert_same_bits(ours, bare, records):
    """The good records as without us, the repaired ones, and nothing else: so nothing grey."""
    ours, bare = media_seen(ours), media_seen(bare)
    assert len(bare) == len(good(records)) and bare <= ours
    assert len(ours) == sum(record.fate != "skip" for record in records)


def assert_ledger_names(folder, records, by_number=True):
    planted = {
        fate: {number for number, record in enumerate(records) if record.fate == fate}
        for fate in ("skip", "repair")
    }
    named = {
        fate: {line["record"] for line in media.ledger_lines(folder / "ledger", fate)} - {None}
        for fate in planted
    }
    if by_number:  # a stand-in that needs a repair may show under the number of a dead record
        assert named["skip"] == planted["skip"]
        assert named["repair"] - planted["skip"] == planted["repair"]
    report = shell("qwen-vl-safe report ledger", folder)
    print(report)
    assert f"0 refusals, {len(planted['skip'])} skip" in report and "placeholder" not in report
    return report


def assert_whole_groups(folder, records, is_numbered=True):
    """The file "groups" has a step and the ids that a rank had in it, on each line."""
    groups = defaultdict(list)
    for step, *ids in map(str.split, (folder / "groups").read_text().splitlines()):
        groups[step] += ids
    assert len(groups) == len(records)
    assert all(group == group[:1] * 4 for group in groups.values()), groups
    trained_on = {group[0] for group in groups.values()}
    for fate in ("skip", "repair"):
        planted = {f"r{n}" for n, record in enumerate(records) if record.fate == fate}
        named = {line["record_id"] for line in media.ledger_lines(folder / "ledger", fate)}
        assert named - {None} == planted or not is_numbered
        assert not planted & trained_on if fate == "skip" else planted <= trained_on
    return trained_on

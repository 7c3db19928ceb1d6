"""The sweep's rows that start a process: the commands, and ``install``."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

from benchmarks.sweep_cases import Case, row
from benchmarks.sweep_functions import LONG_CLIP, PHOTO, THUMBNAIL

LOAD_ONE = "import sys, qwen_vl_utils; qwen_vl_utils.fetch_image({'image': sys.argv[1]})"
CHECK = """
import json, sys
from PIL import Image
for line in open(sys.argv[1]):
    with Image.open(json.loads(line)["messages"][0]["content"][0]["image"]) as image:
        image.{}
"""
REPORT = """
import collections, json, pathlib, sys
files = pathlib.Path(sys.argv[1]).glob("*.jsonl")
skips = {(e["record"], e["source"]): e for file in files for e in map(json.loads, file.open())}
print(collections.Counter(e["cause"] for e in skips.values()), sorted(skips)[:20])
"""
PREVIEW = """
import sys, qwen_vl_utils
kind, source, output = sys.argv[1:]
if kind == "image":
    qwen_vl_utils.fetch_image({kind: source}).save(output)
else:
    from torchvision.utils import save_image
    save_image(qwen_vl_utils.fetch_video({kind: source}) / 255, output)
"""
CACHE = """
import pathlib, sys
sizes = [path.stat().st_size for path in pathlib.Path(sys.argv[1]).rglob("*.clip")]
print(len(sizes), sum(sizes))
"""


def python(*arguments):
    def start():
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()

    return start


command = partial(python, "-m", "qwen_vl_safe")


@row("install, in a script that loads an image", THUMBNAIL)
def install(inputs, size):
    image = inputs.image(size)
    ours = python("-c", f"import qwen_vl_safe; qwen_vl_safe.install(); {LOAD_ONE}", image)
    return Case(ours, {"the script alone": python("-c", LOAD_ONE, image)})


@row("`run`: an empty script; one that loads an image", "pass", LOAD_ONE)
def run(inputs, script):
    arguments = "-c", script, inputs.image(THUMBNAIL)
    return Case(command("run", "--", sys.executable, *arguments), {"python": python(*arguments)})


@row("`check --quick`: 10 images; 5,000", 10, 5000)
def check_headers(inputs, records):
    path = inputs.dataset(records, inputs.image(THUMBNAIL))
    peers = {"a script, Pillow": python("-c", CHECK.format("size"), path)}
    return Case(command("check", path, "--quick", "--workers", 1), peers)


@row("`check`: 10 photos; 500", 10, 500)
def check(inputs, records):
    path = inputs.dataset(records, inputs.image(PHOTO))
    peers = {"a script, Pillow": python("-c", CHECK.format("load()"), path)}
    return Case(command("check", path, "--workers", 1), peers)


@row("`report`: 10 skips; 50,000", 10, 50_000)
def report(inputs, skips):
    path = inputs.ledger(skips)
    return Case(command("report", path), {"a script, json": python("-c", REPORT, path)})


@row("`preview`: 128 px; a 720p clip", "image", "video")
def preview(inputs, kind):
    source = inputs.image(THUMBNAIL) if kind == "image" else inputs.video(*LONG_CLIP)
    output = inputs.folder / "preview.png"
    peers = {"a script, qwen_vl_utils": python("-c", PREVIEW, kind, source, output)}
    return Case(command("preview", source, "--output", output), peers)


@row("`cache`: 1 clip; 1,000", 1, 1000)
def cache(inputs, clips):
    path = inputs.cache(clips)
    return Case(command("cache", path), {"a script, pathlib": python("-c", CACHE, path)})


@row("`doctor`", None)
def doctor(inputs, _):
    return Case(command("doctor"), {})


@row("`bench`, one round on 128 px", THUMBNAIL)
def bench(inputs, size):
    return Case(command("bench", inputs.image(size), "--rounds", 1), {})

"""Video-R1's edited qwen_vl_utils, from the checkout of tulerfeng/Video-R1 that $VIDEO_R1 names."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.frameworks import media
from tests.frameworks.real.recipes import shell
from tests.support.encoding import encode

CHECKOUT = os.environ.get("VIDEO_R1")
PROGRAM = """
import hashlib, json, sys
import numpy as np
from qwen_vl_utils import process_vision_info, smart_resize

def facts(value):
    if isinstance(value, list):
        return [facts(each) for each in value]
    array = np.ascontiguousarray(value)
    return [type(value).__name__, array.shape, hashlib.sha256(array).hexdigest()]

results = [smart_resize(1080, 1920)]
for part in json.load(open("parts.json")):
    images, videos, keywords = process_vision_info([{"role": "user", "content": [part]}], True)
    results.append([facts(images or videos), keywords])
json.dump(results, open(sys.argv[1], "w"))
"""


@pytest.mark.skipif(not CHECKOUT, reason="needs $VIDEO_R1")
def test_the_same_tensors_with_run_and_without(tmp_path):
    encode(tmp_path / "clip.mp4", range(250), size=(512, 288))
    media.picture(1).resize((1280, 720)).save(tmp_path / "photo.jpg")
    frames = media.frame_list(tmp_path, 5)
    parts = [
        {"video": "clip.mp4"},
        {"video": "clip.mp4", "nframes": 6, "max_pixels": 360 * 420},
        {"video": "clip.mp4", "resized_height": 720, "resized_width": 1280},
        {"video": frames, "fps": 1.0},
        {"image": "photo.jpg"},
        {"image": "photo.jpg", "max_pixels": 600_000},
        {"image": "photo.jpg", "resized_height": 900, "resized_width": 900},
    ]
    (tmp_path / "parts.json").write_text(json.dumps(parts))
    (tmp_path / "program.py").write_text(PROGRAM)
    paths = [Path(CHECKOUT, "src/qwen-vl-utils/src"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, paths)))
    program = f"{sys.executable} program.py"
    shell(f"{program} bare.json", tmp_path, PYTHONPATH=path)
    run = f"{sys.executable} -m qwen_vl_safe run --ledger ledger"
    assert shell(f"{run} -- {program} ours.json", tmp_path, PYTHONPATH=path) == ""
    bare, ours = (json.loads((tmp_path / f"{way}.json").read_text()) for way in ("bare", "ours"))
    assert ours == bare and bare[1][0][0][1] == [16, 3, 224, 420]
    loaded = media.ledger_lines(tmp_path / "ledger", "loaded")
    assert sum(line["items"] for line in loaded) == len(parts)

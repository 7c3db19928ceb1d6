"""A check of images starts quickly and stays small, since no process of it imports torch."""

import json
import os

import pytest

from tests.support.calls import python


@pytest.mark.parametrize("depth", [["--quick"], []], ids=["quick", "default"])
def test_a_check_of_images(tmp_path, jpeg, images, depth):
    (tmp_path / "torch.py").write_text("import os; open('imported', 'w').close(); os._exit(9)")
    (tmp_path / "a.jpg").write_bytes(jpeg(1, (400, 200)))
    names = ["a.jpg", str(images("cut_half_baseline.jpg")), "gone.jpg"]
    records = [{"query": "What?", "response": "Red.", "images": [name]} for name in names]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = ["-m", "qwen_vl_safe", "check", "data.jsonl", "--write-clean", "clean.jsonl", *depth]
    done = python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert not (tmp_path / "imported").exists()
    assert "2 usable, 1 unusable" in done.stdout, done.stderr

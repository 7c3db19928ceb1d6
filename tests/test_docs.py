"""Every Python example in the README and docs runs, unless its first line says what it needs."""

import json
import os
import re
import shutil

import pytest

from tests.support.calls import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the examples take as given.
PRELUDE = """
import sys; sys.path.append({root!r})
messages = [{{"role": "user", "content": [{{"type": "video", "video": "clip.mp4", "nframes": 4}}]}}]
records = [{{"messages": messages}}] * 4
"""
CHAT = {
    "messages": [
        {"role": "user", "content": "<image>What is this?"},
        {"role": "assistant", "content": "A test card."},
    ],
    "images": ["photo.jpg"],
}
WITH_PROCESSOR = """
from examples.tiny_qwen import make_model, make_processor
processor = make_processor()
model = make_model(processor)
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples(page, tmp_path, videos, images, request):
    for code in examples(page):
        compile(code, page.name, "exec")
    program = "\n".join(code for code in examples(page) if not code.startswith("# Needs "))
    if re.search(r"\bprocessor\b", program):
        pytest.importorskip("transformers")
        program = WITH_PROCESSOR + program
    if "Trainer(" in program:
        pytest.importorskip("accelerate")
        pytest.importorskip("datasets")
    if "talk.wav" in program:
        sounds = request.getfixturevalue("sounds")
        shutil.copy(sounds("mono.wav"), tmp_path / "talk.wav")
        shutil.copy(sounds("aac.mp4"), tmp_path / "interview.mp4")
    shutil.copy(videos("plain.mp4"), tmp_path / "clip.mp4")
    shutil.copy(images("baseline.jpg"), tmp_path / "photo.jpg")
    (tmp_path / "train.jsonl").write_text('{"image": "photo.jpg"}\n{"image": "absent.jpg"}\n')
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 4)
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path / "hub")}
    offline = os.environ | hub
    done = python("-c", PRELUDE.format(root=str(ROOT)) + program, cwd=tmp_path, env=offline)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_architecture_names_every_package():
    packages = [path.parent.name for path in ROOT.glob("qwen_vl_safe/*/__init__.py")]
    text = (ROOT / "docs/architecture.md").read_text()
    assert packages and [name for name in packages if f"`{name}`" not in text] == []

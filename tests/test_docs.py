"""The examples and commands of the README and docs run, unless they need a real framework."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from qwen_vl_safe import ChatDataset
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._records.layouts import LAYOUTS
from tests.support.calls import ROOT, python

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
    ROOT / "benchmarks/README.md",
]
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


# Other tests run these: Ray must stay on loopback, and `bench` and the trainers take long.
RUN_ELSEWHERE = re.compile(r"--ray|^qwen-vl-safe (run|bench)|ledger")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(examples(page, "sh")).splitlines()
    ours = (line for line in lines if line.startswith(("qwen-vl-safe ", "mkdir ", "export ")))
    return [line for line in ours if not RUN_ELSEWHERE.search(line)]


def save_tiny_checkpoint(folder):
    """transformers takes a local folder before a model of that name on the Hub."""
    from examples.tiny_qwen import make_model, make_processor

    processor = make_processor()
    processor.save_pretrained(folder)
    make_model(processor).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples(page, tmp_path, videos, images, request):
    for code in examples(page):
        compile(code, page.name, "exec")
    apart = ("# Needs ", "# train.py")
    program = "\n".join(code for code in examples(page) if not code.startswith(apart))
    if re.search(r"\bprocessor\b", program):
        pytest.importorskip("transformers")
    if "from_pretrained(checkpoint)" in program:  # complete as pasted, so it is given no names
        save_tiny_checkpoint(tmp_path / re.search(r'checkpoint = "(.*)"', program)[1])
    else:
        given = WITH_PROCESSOR if re.search(r"\bprocessor\b", program) else ""
        program = PRELUDE.format(root=str(ROOT)) + given + program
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
    done = python("-c", program, cwd=tmp_path, env=offline)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name_of)
def test_commands(page, tmp_path, images, monkeypatch):
    pytest.importorskip("transformers")
    from examples.tiny_qwen import make_processor

    monkeypatch.chdir(tmp_path)
    make_processor().save_pretrained("model")
    monkeypatch.setenv("MODEL_DIR", "model")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    shutil.copy(images("baseline.jpg"), "photo.jpg")
    for name in ("train.jsonl", "chats.jsonl", "other.json"):
        (tmp_path / name).write_text(f"{json.dumps(CHAT)}\n" * 2)
    roles = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
    entry = {
        "file_name": "train.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
        "tags": roles | {"assistant_tag": "assistant"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    (tmp_path / "train.yaml").write_text("dataset: mine\ndataset_dir: .\n")
    for line in commands(page):
        program, *arguments = shlex.split(os.path.expandvars(line), comments=True)
        if program == "export":
            monkeypatch.setenv(*arguments[0].split("="))
        elif program == "mkdir":
            os.mkdir(arguments[-1])
        else:
            assert main([each.replace("/data", ".") for each in arguments]) == 0, line


@pytest.mark.slow
def test_the_readmes_script_prints_what_is_shown(tmp_path, images):
    page = ROOT / "README.md"
    (script,) = (code for code in examples(page) if code.startswith("# train.py"))
    (tmp_path / "train.py").write_text(script)
    shutil.copy(images("baseline.jpg"), tmp_path / "photo.jpg")
    shutil.copy(images("cut_half_baseline.jpg"), tmp_path / "cut.jpg")
    command, *shown = examples(page, "text")[0].rpartition("$ ")[2].splitlines()
    arguments = [sys.executable if word == "python" else word for word in command.split()[1:]]
    printed = subprocess.check_output(
        [sys.executable, "-m", "qwen_vl_safe", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert re.sub(r"\d+%", "", printed).splitlines() == [re.sub(r"\d+%", "", s) for s in shown]
    assert main(["report", str(tmp_path / "ledger")]) == 0


def test_each_layouts_example_gives_the_same_sample(tmp_path, images):
    pytest.importorskip("transformers")
    from examples.tiny_qwen import make_processor

    shutil.copy(images("baseline.jpg"), tmp_path / "photo.jpg")
    shown = re.findall(r"(?m)\| `(\{.*\})` \|$", (ROOT / "docs/datasets.md").read_text())
    dataset = ChatDataset(
        list(map(json.loads, shown)), make_processor(), root=tmp_path, max_failure_rate=0
    )
    samples = [(each["input_ids"].tolist(), each["labels"].tolist()) for each in dataset]
    assert len(samples) > len(LAYOUTS) and samples == samples[:1] * len(samples)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    text = re.sub(r'<img src="(.*?)"', r"](\1)", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_architecture_names_every_package():
    packages = [path.parent.name for path in ROOT.glob("qwen_vl_safe/*/__init__.py")]
    text = (ROOT / "docs/maintainers/architecture.md").read_text()
    assert packages and [name for name in packages if f"`{name}`" not in text] == []

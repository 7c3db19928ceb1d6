"""Each trainer's layout rules. tests/frameworks/real holds four of them to the real trainers."""

import json
import random

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._check.settings import trainer_for


def asking(content, key="messages", **columns):
    return {
        key: [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}],
        **columns,
    }


def llava(text, **columns):
    return {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "A"}],
        **columns,
    }


BLOCK = {"type": "image", "source": {"type": "url", "url": "a.jpg"}}
VERSION_1 = {"messages": [{"role": "user", "content": [{"type": "image_url", "value": "a.jpg"}]}]}
REJECTS, TAGS = "trainer_rejects", "tag_mismatch"
# The trainer, the record, and its fault or else how many files it names.
CASES = [
    (None, VERSION_1, 1),
    (None, asking([BLOCK]), 1),
    (None, asking("<image>", images=["a"], rejected_images=["b"], rejected_videos=["c"]), 3),
    (None, asking("<audio>", audios=["a.wav"]), 1),
    (None, asking("No tag", images=["a.jpg"]), TAGS),
    ("swift", asking("No tag", images=["a.jpg"], rejected_images=["b.jpg"]), 2),
    ("swift", asking("<image> is a tag"), 0),
    ("swift", asking([BLOCK], images=["a.jpg"]), REJECTS),
    ("swift", {"query": "Q", "response": "A", "video": "a.mp4"}, 1),
    ("llamafactory", VERSION_1, 1),
    ("llamafactory", llava("<image>", images=["a.jpg"]), 1),
    ("llamafactory", {"instruction": "<video>", "output": "A", "videos": ["a.mp4"]}, 1),
    ("llamafactory", asking("<image> is a tag"), TAGS),
    ("llamafactory", asking("<image>", images=["https://localhost/a.jpg"]), REJECTS),
    ("transformers", asking("No tag", images=["a.jpg"]), 1),
    ("transformers", asking([{"type": "image"}], images=["a.jpg", "b.jpg"]), REJECTS),
    ("verl", asking("<image> is a tag", "prompt"), 0),
    ("verl", asking("No tag", "prompt", images=["a.jpg"]), TAGS),
    ("verl", asking("<video>", "prompt", videos=[{"video": "a.mp4", "fps": 1}]), 1),
    ("verl", asking("<image>", "prompt", images=[{"bytes": None, "path": "a.jpg"}]), REJECTS),
    ("ovis", llava("<video>", video_frames=["a.jpg"]), 1),
    ("ovis", llava("<video>", video="a.mp4", video_frames=[]), REJECTS),
    ("ovis", llava("<video>", video="a.mp4", image=None), REJECTS),
    ("ovis", llava("<video>", video="a.mp4", image="a.jpg"), TAGS),
]


@pytest.mark.parametrize(("host", "record", "expected"), CASES)
def test_layout_rules(tmp_path, host, record, expected):
    reading = trainer_for(host).layout(tmp_path / "data.jsonl", None)(record)
    assert (reading.faults[0][0] if reading.faults else len(reading.tasks)) == expected


@pytest.mark.parametrize("host", [None, "swift", "llamafactory", "transformers", "verl", "ovis"])
def test_a_field_of_any_type_gives_a_verdict(tmp_path, host):
    layout, rng = trainer_for(host).layout(tmp_path / "data.jsonl", None), random.Random(0)

    def spoiled(value):
        if rng.random() < 0.1:
            return rng.choice([None, 7, True, "", "[{", "a\0", [], [[]], [None], {}, {"type": []}])
        if isinstance(value, dict):
            return {key: spoiled(each) for key, each in value.items() if rng.random() < 0.97}
        return list(map(spoiled, value)) if isinstance(value, list) else value

    for _, record, _ in CASES * 60:
        reading = layout(spoiled(record))
        assert reading.faults or reading.chat is None or isinstance(reading.chat().messages, list)


def test_llamafactory_follows_dataset_info(tmp_path):
    entry = {
        "file_name": "data.json",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "pics"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    reading = trainer_for("llamafactory").layout(tmp_path / "data.json", None)(
        llava("<image>", pics=["a.jpg"])
    )
    assert [task.part for task in reading.tasks] == [{"image": str(tmp_path / "a.jpg")}]


def test_ovis_is_told_what_a_file_needs_and_gets_an_array(folder):
    records = [llava("<image>", image=f"media/{name}.jpg") for name in ("good", "cut")]
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-16")
    cut, flaw = safe.check_dataset(path, host="ovis", workers=1, write_clean=folder / "clean.json")
    assert (cut.record, cut.severity, cut.kind) == (1, "error", "needs_repair")
    assert cut.detail.endswith("in Ovis it needs --write-repaired") and "JSON array" in flaw.detail
    assert json.loads((folder / "clean.json").read_text("utf-8")) == records[:1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"host": "axolotl"}, "host must be one of"),
        ({"host": "lerobot"}, "no LeRobot dataset"),
        ({"host": "llamafactory", "video_start": 1}, "no setting like video_start"),
        ({"max_tokens": 5}, "needs a processor"),
        ({"lengths": "lengths.jsonl"}, "come from a processor"),
        ({"processor": "Qwen/Qwen3-VL-2B"}, "folder of a saved one"),
        ({"write_repaired": "repaired", "depth": "quick"}, "cannot write repairs"),
        ({"max_pixels": -1}, "max_pixels must be"),
        ({"colour": 1}, "does not take colour"),
    ],
)
def test_wrong_arguments(tmp_path, keywords, message):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(llava("<image>", image="a.jpg")))
    with pytest.raises(safe.RequestError, match=message):
        safe.check_dataset(path, **keywords)

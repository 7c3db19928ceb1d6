"""What the trainers' rules blame on a record, which release they follow, and their templates."""

import importlib.metadata
import json
import random

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._check.settings import trainer_for
from qwen_vl_safe._records.roots import Roots
from tests.check.test_trainers import CASES, FINETUNE, asking, llava, write

pytestmark = pytest.mark.usefixtures("shared_worker")

GOOD = {
    "swift": asking("<image>", images=["a.jpg"]),
    "llamafactory": asking("<image>", images=["a.jpg"]),
    "transformers": asking("What?", images=["a.jpg"]),
    "verl": asking("<image>", "prompt", images=["a.jpg"]),
    "ovis": llava("<image>", image="a.jpg"),
    FINETUNE: llava("<image>", image="a.jpg"),
}
CALL = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
RICH_RECORDS = [
    {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.jpg"}}]},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": {"found": 1}},
            {"role": "assistant", "content": [{"type": "tool_use", "input": 1}]},
        ]
    },
    {"instruction": "<image>", "output": "A", "history": [["Q", "A"]], "images": ["a.jpg"]},
    {"query": "Q", "response": ["A"], "history": "[['Q', 'A']]", "chat_template_kwargs": {}},
    {"conversation": [{"human": "Q", "assistant": "A"}], "image": "a.jpg"}
    | {"objects": {"ref": ["cat"], "bbox": [[1, 2, 3, 4]], "image_id": [0]}},
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
]
WRONG_VALUES = [None, 7, 10**400, "", "[{", "[1]", b"x", [], [[]], [7], [{}], {}, {"type": []}]


@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError, ValueError])
@pytest.mark.parametrize("host", GOOD)
def test_a_bug_of_ours_costs_no_record(tmp_path, monkeypatch, host, bug):
    def resolve(self, source):
        raise bug("ours")

    monkeypatch.setattr(Roots, "resolve", resolve)
    path, clean = write(tmp_path / "data.jsonl", [GOOD[host]]), tmp_path / "clean.jsonl"
    with pytest.raises(bug, match="ours"):
        list(safe.check_dataset(path, host=host, workers=1, write_clean=clean))
    assert not clean.exists()


@pytest.mark.parametrize("host", GOOD)
def test_the_rules_check_every_field_that_they_use(tmp_path, host):
    layout, rng = trainer_for(host).interpreter(tmp_path / "data.jsonl", None), random.Random(0)

    def spoiled(value):
        if rng.random() < 0.07:
            return rng.choice(WRONG_VALUES)
        if isinstance(value, dict):
            return {key: spoiled(each) for key, each in value.items() if rng.random() < 0.96}
        return list(map(spoiled, value)) if isinstance(value, list) else value

    records = RICH_RECORDS * 400 + [record for _, record, _ in CASES] * 40
    kinds = {kind for record in records for kind, _ in layout(spoiled(record)).faults}
    assert "trainer_rejects" in kinds


def test_a_wrong_dataset_info_is_not_blamed_on_the_records(tmp_path):
    entry = {"file_name": "data.jsonl", "columns": ["messages"]}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    path = write(tmp_path / "data.jsonl", [GOOD["llamafactory"]])
    with pytest.raises(safe.RequestError, match="the columns of 'mine'"):
        safe.check_dataset(path, host="llamafactory")


@pytest.mark.parametrize(("installed", "differs"), [("4.6.1", False), ("4.61.0", True)])
def test_the_release_that_is_followed_is_named(monkeypatch, installed, differs):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: installed)
    basis = trainer_for("swift").basis()
    assert "ms-swift 4.6" in basis and (f"ms-swift is {installed}" in basis) == differs
    assert all(trainer_for(host).follows for host in (*GOOD, "lerobot"))


@pytest.fixture
def length_under(folder):
    pytest.importorskip("transformers")
    from tests.inputs.real_templates import make_processor

    make_processor("3").save_pretrained(folder / "processor")

    def length(record, **settings):
        path, lengths = write(folder / "data.jsonl", [record]), folder / "lengths.jsonl"
        (config := folder / "train.yaml").write_text(json.dumps(settings))
        keywords = {"processor": folder / "processor", "lengths": lengths, "workers": 1}
        assert not list(safe.check_dataset([path, config], host="llamafactory", **keywords))
        return json.loads(lengths.read_text())["tokens"]

    return length


def test_llamafactorys_template_and_system_prompt_are_counted(length_under):
    plain = "qwen3_vl_nothink"
    told = length_under(asking("Q", system="Be brief."), template=plain)
    assert told > length_under(asking("Q"), template=plain)
    assert length_under(asking("Q"), default_system="Be brief.") == told
    assert length_under(asking("Q"), template="qwen2_vl", default_system="Be brief.") == told
    helpful = asking("Q", system="You are a helpful assistant.")
    assert length_under(asking("Q"), template="qwen2_vl") == length_under(helpful, template=plain)
    thought = asking("Q")
    thought["messages"][1]["content"] = "<think>\n\n</think>\n\nA"
    assert length_under(asking("Q"), template="qwen3_vl") == length_under(thought, template=plain)


def test_a_template_that_cannot_be_counted_is_refused(length_under):
    with pytest.raises(safe.RequestError):
        length_under(asking("Q"), template="llava")
    with pytest.raises(safe.RequestError, match="cannot count a video's tokens"):
        length_under(asking("<video>", videos=["media/good.mp4"]), template="qwen2_vl")

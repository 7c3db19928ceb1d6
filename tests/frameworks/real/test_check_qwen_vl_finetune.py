import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import transformers
import yaml

import qwen_vl_safe as safe
from tests.check.conftest import shared_worker  # noqa: F401
from tests.frameworks.real import agreement
from tests.frameworks.real.recipes import write_records

sys.path.insert(0, os.environ["QWEN_VL_FINETUNE"])

from qwenvl import data
from qwenvl.data.data_processor import LazySupervisedDataset
from qwenvl.train.argument import DataArguments

pytestmark = pytest.mark.usefixtures("shared_worker")

HOST = "qwen-vl-finetune"


@pytest.fixture
def dataset_of(files, tmp_path, monkeypatch):
    agreement.plant(files, tmp_path)
    monkeypatch.chdir(tmp_path)

    def dataset(path, model, **settings):
        monkeypatch.setitem(data.data_dict, "mine", {"annotation_path": str(path), "data_path": ""})
        arguments = DataArguments(dataset_use="mine", **settings)
        arguments.model_type = "qwen3vl"
        return LazySupervisedDataset(transformers.AutoProcessor.from_pretrained(model), arguments)

    return dataset


def length_of(dataset, row):
    """As ``dataset[i]``, which on an error would sleep and then take the next record."""
    return dataset.item_fn(row if isinstance(row, list) else [row])["input_ids"].shape[1]


def lengths_of(dataset):
    return [length_of(dataset, row) for row in dataset.list_data_dict]


def llava(question, answer="A thing.", asker="human", **columns):
    turns = [{"from": asker, "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, **columns}


def tagged(kind, source):
    return llava(f"<{kind}>\nWhat is it? ", **{kind: [source]})


def test_verdicts_and_lengths(dataset_of, model, tmp_path):
    records = [
        *agreement.each_file(tagged),
        llava("<video>", video_frames=agreement.FRAMES),
        llava("<video>", video=agreement.FRAMES),
        llava("No tag.", video_frames=agreement.FRAMES),
        llava("<image>", image="http://127.0.0.1:9/photo.jpg"),
        llava("<image>", image=agreement.inline(tmp_path / "photo.jpg")),
        llava("<image>", image=f"file://{tmp_path}/photo.jpg"),
        llava("<image>", images=["photo.jpg"]),
        llava("What?", "This: <image>", image="photo.jpg"),
        llava("<image>", "An <image> tag.", image="photo.jpg"),
        llava("<image>", asker="user", image="photo.jpg"),
        llava("Only text.", asker="user"),
        llava("No tag.", image="photo.jpg"),
        llava("What does <image> mean?"),
        llava(" A <video> and\n<image> ", image="photo.jpg", video="bt709.mp4"),
        llava("<video><video>", video=["long.mp4", "bt709.mp4"], image=None),
        llava("<image>", None, image="photo.jpg"),
        agreement.asking("<image>", image="photo.jpg"),
    ]
    write_records(path := tmp_path / "none.jsonl", [])
    dataset = dataset_of(path, model)
    agreement.assert_agreement(records, tmp_path, HOST, model, lambda row: length_of(dataset, row))


def test_the_repaired_copy_loads_whole(dataset_of, model, tmp_path):
    clean, lengths = agreement.repaired_copy(tagged, tmp_path, HOST, model)
    assert lengths_of(dataset_of(clean, model)) == lengths


@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen2_5_VL"])
def test_packs_and_budgets(dataset_of, tmp_path, capsys, family):
    tiny = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
    tiny["make_processor"](family).save_pretrained(model := tmp_path / "processor")
    budgets = {"max_pixels": 50_176, "min_pixels": 784, "video_fps": 1, "video_max_frames": 6}
    budgets |= {"video_max_pixels": 12_544, "video_min_pixels": 3_136}
    (config := tmp_path / "train.yaml").write_text(yaml.safe_dump(budgets))
    image, video = tagged("image", "large.jpg"), tagged("video", "bt709.mp4")
    packs = [[image, video, llava("Only text.")], [tagged("image", "turned.jpg")]]
    (path := tmp_path / "packed.json").write_text(json.dumps(packs, indent=2))
    lengths = lengths_of(dataset_of(path, model, data_packing=True, **budgets))
    assert agreement.checked(path, HOST, model, config) == (lengths, [])
    shown = agreement.previewed(capsys, path, 0, HOST, model, "--config", config)
    assert f"{lengths[0]:,} tokens in all" in shown


def test_files_that_it_cannot_parse(dataset_of, model, tmp_path):
    line = json.dumps(llava("Only text."))
    texts = {
        "blank.jsonl": f"{line}\n\n",
        "marked.jsonl": f"\ufeff{line}\n",
        "lines.json": f"{line}\n{line}\n",
        "array.jsonl": f"[\n{line}\n]",
    }
    for name, text in texts.items():
        (path := tmp_path / name).write_text(text)
        with pytest.raises(ValueError):
            dataset_of(path, model)
        (flaw,) = safe.check_dataset(path, host=HOST, write_clean=tmp_path / f"clean-{name}")
        assert flaw.kind == "malformed_file" and dataset_of(tmp_path / f"clean-{name}", model)

import json
from pathlib import Path

import datasets
import pytest
import transformers
import trl
from PIL import Image
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import qwen_vl_safe as safe
from tests.check.conftest import shared_worker  # noqa: F401
from tests.frameworks.real import agreement
from tests.frameworks.real.agreement import asking, turns
from tests.frameworks.real.recipes import write_records

pytestmark = pytest.mark.usefixtures("shared_worker")


@pytest.fixture(scope="module")
def with_real_template(model, tmp_path_factory):
    processor = transformers.AutoProcessor.from_pretrained(model)
    processor.chat_template = (
        Path(trl.__file__).parent / "chat_templates/qwen3_vl.jinja"
    ).read_text()
    processor.save_pretrained(folder := tmp_path_factory.mktemp("processor"))
    return folder


@pytest.fixture
def length(with_real_template, files, tmp_path, monkeypatch):
    agreement.plant(files, tmp_path)
    monkeypatch.chdir(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(with_real_template)
    collate = DataCollatorForVisionLanguageModeling(processor, max_length=None)

    def length_of(record):
        if record.get("without_trl"):
            return len(processor.apply_chat_template(record["messages"], tokenize=True)[0])
        inputs = collate([{"images": [], **record}])
        for kind in ("image", "video"):  # the model needs a pad token for each patch
            pads = (inputs["input_ids"] == getattr(processor, f"{kind}_token_id")).sum()
            assert pads == sum(grid.prod() for grid in inputs.get(f"{kind}_grid_thw", [])) // 4
        return inputs["input_ids"].shape[1]

    return length_of


def in_parts(kind, source):
    return asking([{"type": kind, kind: source}, {"type": "text", "text": "What is it?"}])


def test_verdicts_and_lengths(length, with_real_template, tmp_path):
    photo, part = ["photo.jpg"], {"type": "image", "image": "photo.jpg"}
    records = [
        *agreement.each_file(in_parts),
        asking("No tag.", images=photo * 2),
        asking("<image> is only text.", image="photo.jpg"),
        asking("What does <image> mean?"),
        asking("<video>", videos=["absent.mp4"]),
        asking([{"type": "image"}], images=photo),
        asking([{"type": "image"}], images=photo * 2),
        asking([{"type": "image"}]),
        {"messages": turns("user", [{"type": "image", "url": "photo.jpg"}]), "without_trl": True},
        asking([{"type": "image_url", "image_url": {"url": "photo.jpg"}}]),
        asking([{"type": "image", "image": "large.jpg", "max_pixels": 9999}]),
        asking([{"type": "video", "path": "long.mp4", "video_end": 1}, part]),
        in_parts("image", agreement.inline(tmp_path / "photo.jpg")),
        in_parts("image", f"file://{tmp_path}/photo.jpg"),
        {"messages": turns("system", [part], "user", "A", "assistant", "B")},
        {"messages": turns("user", "A", "assistant", [part])},
        {"messages": turns("human", "A", "gpt", "B"), "images": photo},
        {"messages": turns("user", "Unanswered."), "images": photo},
        {"messages": []},
    ]
    agreement.assert_agreement(records, tmp_path, "transformers", with_real_template, length)


def test_the_repaired_copy_loads_whole(length, with_real_template, tmp_path):
    clean, lengths = agreement.repaired_copy(in_parts, tmp_path, "transformers", with_real_template)
    rows = datasets.load_dataset("json", data_files=str(clean), split="train")
    assert [length(json.loads(json.dumps(row))) for row in rows] == lengths


def test_columns(length, tmp_path, monkeypatch):
    agreement.assert_agreement_on_columns(tmp_path, "transformers", monkeypatch)


def test_formats_are_judged_without_a_processor_too(length, tmp_path):
    def fails(record):
        try:
            length(record)
        except Exception:
            return True
        return False

    picture = Image.open(tmp_path / "photo.jpg")
    for suffix in ("gif", "webp", "png"):
        picture.save(tmp_path / f"still.{suffix}")
        picture.save(tmp_path / f"two.{suffix}", save_all=True, append_images=[picture.rotate(9)])
    names = [f"{name}.{suffix}" for name in ("still", "two") for suffix in ("gif", "webp", "png")]
    records = [asking("What?", images=[name]) for name in (*names, "fax.tif", "misnamed.jpg")]
    write_records(path := tmp_path / "data.jsonl", records)
    refused = [each.record for each in safe.check_dataset(path, host="transformers", workers=1)]
    assert refused == [n for n, record in enumerate(records) if fails(record)] == [3, 4, 6, 7]

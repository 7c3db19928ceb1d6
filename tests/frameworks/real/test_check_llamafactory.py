import json
from copy import copy
from unittest import mock

import pytest
import yaml
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer, template
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list
from llamafactory.data.processor import SupervisedDatasetProcessor
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model import load_tokenizer
from transformers import Seq2SeqTrainingArguments

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks.llamafactory.templates import TEMPLATES
from tests.check.conftest import shared_worker  # noqa: F401
from tests.frameworks.real import agreement
from tests.frameworks.real.agreement import asking, turns
from tests.frameworks.real.recipes import write_records
from tests.frameworks.real.test_llamafactory import DATASET_INFO

pytestmark = pytest.mark.usefixtures("shared_worker")


class Factory:
    def __init__(self, model, folder, **budgets):
        self.folder = folder
        entry = {**DATASET_INFO, "tags": {**DATASET_INFO["tags"], "system_tag": "system"}}
        info = {"train": entry, "clean": {**entry, "file_name": "clean.jsonl"}}
        (folder / "dataset_info.json").write_text(json.dumps(info))
        self.model = ModelArguments(model_name_or_path=str(model), **budgets)
        self.modules = load_tokenizer(self.model)
        self.use(template="qwen3_vl_nothink")

    def use(self, **settings):
        self.data = DataArguments(
            dataset="clean", dataset_dir=str(self.folder), cutoff_len=10**6, **settings
        )
        with mock.patch.dict(template.TEMPLATES):  # it changes the registered one in place
            template.TEMPLATES[self.data.template] = copy(template.TEMPLATES[self.data.template])
            self.template = get_template_and_fix_tokenizer(self.modules["tokenizer"], self.data)

    def length_of_record(self, record):
        (entry,) = get_dataset_list(["train"], str(self.folder))
        convert = get_dataset_converter("sharegpt", entry, self.data)
        example = convert({"images": None, "videos": None, **record})
        encoder = SupervisedDatasetProcessor(self.template, data_args=self.data, **self.modules)
        encoded = encoder.preprocess_dataset({key: [value] for key, value in example.items()})
        return self.length_of_row({key: value[0] for key, value in encoded.items()})

    def rows(self, stage="sft"):
        training = Seq2SeqTrainingArguments(self.folder / "out", use_cpu=True, report_to="none")
        loaded = get_dataset(self.template, self.model, self.data, training, stage, **self.modules)
        return loaded["train_dataset"]

    def length_of_row(self, row):
        """Loads its media as the collator does. The model needs a pad token for each patch."""
        ids, processor = row["input_ids"], self.modules["processor"]
        images, videos = row["images"] or [], row["videos"] or []
        inputs = self.template.mm_plugin.get_mm_inputs(
            images, videos, [], [len(images)], [len(videos)], [0], [ids], processor
        )
        for kind in ("image", "video"):
            grids = inputs.get(f"{kind}_grid_thw", [])
            pads = ids.count(getattr(processor, f"{kind}_token_id"))
            assert pads == sum(int(grid.prod()) for grid in grids) // 4
        return len(ids)


@pytest.fixture
def factory(model, files, tmp_path):
    agreement.plant(files, tmp_path)
    return Factory(model, tmp_path)


def test_verdicts_and_lengths(factory, model, tmp_path):
    photo = ["photo.jpg"]
    later = turns("user", "A", "assistant", "B", "user", "<image>", "assistant", "C")
    records = [
        *agreement.each_file(agreement.tagged),
        asking("No tag.", images=photo),
        asking("<image>One tag.", images=photo * 2),
        asking("What does <image> mean?"),
        asking("What does <audio> mean?"),
        asking("Only text."),
        asking("<image>", images="photo.jpg"),
        asking("<image>", images=[agreement.inline(tmp_path / "photo.jpg")]),
        asking("<image>", images=[f"file://{tmp_path}/photo.jpg"]),
        asking("<video><image>", images=photo, videos=["bt709.mp4"]),
        asking("<video><video>", videos=["rotated.mp4", "bt709.mp4"]),
        asking("<video><video>", videos=["long.mp4", "bt709.mp4"]),
        asking([{"type": "image", "image": "photo.jpg"}]),
        asking(None),
        {"messages": turns("system", "Be brief.") + later, "images": photo},
        {
            "messages": later[:2] + turns("user", "<video>", "assistant", "C"),
            "videos": ["long.mp4"],
        },
        {"messages": turns("user", "A", "observation", "B")},
        {"messages": turns("user", "A", "assistant", "B", "observation", "C", "assistant", "D")},
        {"messages": turns("user", "Unanswered.")},
        {"messages": turns("human", "A", "gpt", "B")},
        {"messages": []},
    ]

    def types(record):  # its table takes only one type in each column
        lists = [isinstance(video, list) for video in record.get("videos", ())]
        return isinstance(record.get("images"), str), any(lists)

    length = factory.length_of_record
    agreement.assert_agreement(records, tmp_path, "llamafactory", model, length, types)


def test_the_repaired_copy_loads_whole(factory, model, tmp_path):
    """Lists of frames are left out too, since its table cannot mix them with files."""
    _, lengths = agreement.repaired_copy(agreement.tagged, tmp_path, "llamafactory", model)
    assert [factory.length_of_row(row) for row in factory.rows()] == lengths


def test_columns(files, tmp_path, monkeypatch):
    agreement.plant(files, tmp_path)
    agreement.assert_agreement_on_columns(tmp_path, "llamafactory", monkeypatch)


def test_budgets_of_the_yaml_in_check_and_preview(model, files, tmp_path, capsys):
    budgets = {"image_max_pixels": 90_000, "video_max_pixels": 12_000}
    budgets |= {"image_min_pixels": 40_000, "video_fps": 1.0, "video_maxlen": 5}
    agreement.plant(files, tmp_path)
    factory = Factory(model, tmp_path, **budgets)
    (config := tmp_path / "train.yaml").write_text(yaml.safe_dump(budgets))
    records = [agreement.tagged("image", name) for name in ("large.jpg", "turned.jpg")]
    records += [agreement.tagged("video", name) for name in ("long.mp4", "rotated.mp4")]
    write_records(
        path := tmp_path / "clean.jsonl", [{"images": [], "videos": [], **r} for r in records]
    )
    lengths = [factory.length_of_row(row) for row in factory.rows()]
    assert agreement.checked(path, "llamafactory", model, config)[0] == lengths
    for number, length in enumerate(lengths):
        shown = agreement.previewed(capsys, path, number, "llamafactory", model, "--config", config)
        assert f"{length:,} tokens in all" in shown


@pytest.mark.parametrize(
    "settings",
    [
        *({"template": name} for name in TEMPLATES),
        {"template": "qwen2_vl", "default_system": ""},
        {"template": "qwen3_vl_nothink", "default_system": "Count the birds."},
        {"template": "qwen3_vl", "enable_thinking": False},
        {"template": "qwen3_vl", "mask_history": True},
        {"template": "qwen3_6", "mask_history": True, "preserve_thinking": True},
    ],
    ids=str,
)
def test_templates_of_the_yaml(factory, model, tmp_path, settings):
    thought = "<think>\nWings.\n</think>\n\nA bird."
    records = [
        asking("<image>What?", images=["photo.jpg"]),
        {"messages": turns("system", "Be brief.", "user", "A", "assistant", thought)},
        {"messages": turns("user", "A", "assistant", thought, "user", "B", "assistant", "C")},
        {"messages": turns("user", "A", "assistant", "B", "user", "C", "assistant", thought)},
    ]
    write_records(path := tmp_path / "train.jsonl", records)
    (config := tmp_path / "train.yaml").write_text(yaml.safe_dump(settings))
    factory.use(**settings)
    lengths = [factory.length_of_record(record) for record in records]
    assert agreement.checked(path, "llamafactory", model, config) == (lengths, [])


def test_text_for_pretraining(factory, model, tmp_path):
    write_records(path := tmp_path / "clean.jsonl", [{"text": "A <image> tag."}, {"text": "世界"}])
    info = {"clean": {"file_name": path.name, "columns": {"prompt": "text"}}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    lengths = [len(row["input_ids"]) for row in factory.rows("pt")]
    assert agreement.checked(path, "llamafactory", model) == (lengths, [])


def test_csv(factory, model, tmp_path):
    rows = ["instruction,output,images", "<image>Who?,Me.,photo.jpg", "Who?,You.,", "Who?,,"]
    (path := tmp_path / "data.csv").write_text("\n".join(rows))
    names = {"prompt": "instruction", "response": "output", "images": "images"}
    info = {"clean": {"file_name": path.name, "columns": names}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    lengths = [factory.length_of_row(row) for row in factory.rows()]
    assert agreement.checked(path, "llamafactory", model)[0] == [*lengths, None]


@pytest.mark.parametrize(("text_only", "workers"), [(999, 1), (1000, 1), (1000, 2)])
def test_media_that_comes_late(factory, tmp_path, text_only, workers):
    records = [asking("Who?", images=[], videos=[])] * text_only
    records += [asking("<image>", images=["photo.jpg"], videos=[])] * 2
    write_records(path := tmp_path / "clean.jsonl", records)
    (config := tmp_path / "train.yaml").write_text(f"preprocessing_num_workers: {workers}")
    findings = list(safe.check_dataset([path, config], host="llamafactory", workers=1))
    factory.data.preprocessing_num_workers = workers if workers > 1 else None
    if (text_only, workers) == (1000, 1):
        assert [(each.record, each.kind) for each in findings] == [(1000, "malformed_file")]
        with pytest.raises(TypeError, match="to null"):
            factory.rows()
    else:
        assert not findings and len(factory.rows()) == len(records)

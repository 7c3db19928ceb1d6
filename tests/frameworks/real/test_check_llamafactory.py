import json

import pytest
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list
from llamafactory.data.processor import SupervisedDatasetProcessor
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model import load_tokenizer
from transformers import Seq2SeqTrainingArguments

from tests.frameworks.real import agreement
from tests.frameworks.real.agreement import asking, turns
from tests.frameworks.real.test_llamafactory import DATASET_INFO


class Factory:
    def __init__(self, model, folder):
        self.folder = folder
        entry = {**DATASET_INFO, "tags": {**DATASET_INFO["tags"], "system_tag": "system"}}
        info = {"train": entry, "clean": {**entry, "file_name": "clean.jsonl"}}
        (folder / "dataset_info.json").write_text(json.dumps(info))
        self.model = ModelArguments(model_name_or_path=str(model))
        self.data = DataArguments(
            template="qwen3_vl_nothink", dataset="clean", dataset_dir=str(folder), cutoff_len=10**6
        )
        self.modules = load_tokenizer(self.model)
        self.template = get_template_and_fix_tokenizer(self.modules["tokenizer"], self.data)

    def length_of_record(self, record):
        (entry,) = get_dataset_list(["train"], str(self.folder))
        convert = get_dataset_converter("sharegpt", entry, self.data)
        example = convert({"images": None, "videos": None, **record})
        encoder = SupervisedDatasetProcessor(self.template, data_args=self.data, **self.modules)
        encoded = encoder.preprocess_dataset({key: [value] for key, value in example.items()})
        return self.length_of_row({key: value[0] for key, value in encoded.items()})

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
    agreement.assert_agreement(records, tmp_path, "llamafactory", model, factory.length_of_record)


def test_the_repaired_copy_loads_whole(factory, model, tmp_path):
    def record_for(kind, source):  # its Arrow table cannot mix files and lists of frames
        return agreement.tagged(kind, "bt709.mp4" if isinstance(source, list) else source)

    _, lengths = agreement.repaired_copy(record_for, tmp_path, "llamafactory", model)
    training = Seq2SeqTrainingArguments(tmp_path / "out", use_cpu=True, report_to="none")
    loaded = get_dataset(
        factory.template, factory.model, factory.data, training, "sft", **factory.modules
    )
    assert [factory.length_of_row(row) for row in loaded["train_dataset"]] == lengths

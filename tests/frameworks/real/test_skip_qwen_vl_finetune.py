"""Its dataset class and collator. Its trainer needs flash attention and the released vocabulary."""

import os

import pytest
import torch

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, shell, without_us, write_records

CHECKOUT = os.environ.get("QWEN_VL_FINETUNE")
SCRIPT = """
import os, time, torch, transformers
from qwenvl.data import data_dict, data_processor
from qwenvl.train.argument import DataArguments

def never(seconds):
    raise SystemExit("it slept, as it does after a failure")

data_processor.time = type("time", (), {"sleep": never})
data_dict["planted"] = {"annotation_path": "train.jsonl", "data_path": ""}
settings = DataArguments(dataset_use="planted")
settings.model_type = "qwen3vl"
processor = transformers.AutoProcessor.from_pretrained(os.environ["MODEL"])
parts = data_processor.make_supervised_data_module(processor, settings)
calls = []
for batch in torch.utils.data.DataLoader(
    parts["train_dataset"], 2, collate_fn=parts["data_collator"], num_workers=1
):
    keys = ("pixel_values", "pixel_values_videos"), ("image_grid_thw", "video_grid_thw")
    pixels, grids = (torch.cat([batch[k] for k in pair if batch[k] is not None]) for pair in keys)
    calls.append({"pixel_values": pixels, "grid_thw": grids})
torch.save(calls, "calls.pt")
"""


def annotation(record):
    turns = [{"from": "human", "value": f"<{record.tag}>What?"}, {"from": "gpt", "value": "Bars."}]
    return {"conversations": turns, record.tag: record.source}


@pytest.mark.skipif(not CHECKOUT, reason="QWEN_VL_FINETUNE does not name its folder")
def test_its_dataset(tmp_path, model):
    def read(name, records, command):
        (scripts := tmp_path / name / "scripts").mkdir(parents=True)
        write_records(scripts.parent / "train.jsonl", map(annotation, records))
        (scripts / "read.py").write_text(SCRIPT)
        (scripts / "sft.sh").write_text("python scripts/read.py")
        path = os.pathsep.join([CHECKOUT, os.environ["PYTHONPATH"]])
        assert "does not fit" not in shell(command, scripts.parent, MODEL=model, PYTHONPATH=path)
        return torch.load(scripts.parent / "calls.pt")

    records, command = jobs.plant(tmp_path / "media", "image", "video"), recipe("qwen-vl-finetune")
    ours = read("ours", records, command)
    assert len(ours) == len(records) / 2
    jobs.assert_ledger_names(tmp_path / "ours", records)
    jobs.assert_same_bits(ours, read("bare", jobs.good(records), without_us(command)), records)

import math
import socket

import pytest

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, without_us, write_records

BATCH = 2
# JPEGs are decoded by `datasets`, in the dataset. The rest are loaded in the collator.
SCRIPT = f"""
import json, os
import datasets, transformers, trl

def record(tag, source):
    in_column = str(source).endswith(".jpg")
    part = {{"type": tag}} if in_column else {{"type": tag, tag: source}}
    messages = [
        {{"role": "user", "content": [part, {{"type": "text", "text": "What is this?"}}]}},
        {{"role": "assistant", "content": [{{"type": "text", "text": "Bars."}}]}},
    ]
    return {{"messages": json.dumps(messages), "images": [source] if in_column else []}}

table = datasets.Dataset.from_list([record(*json.loads(line)) for line in open("train.jsonl")])
table = table.cast_column("images", datasets.List(datasets.Image()))
table.set_transform(lambda rows: {{**rows, "messages": list(map(json.loads, rows["messages"]))}})
settings = trl.SFTConfig(
    "output", num_train_epochs=1, per_device_train_batch_size={BATCH}, max_length=None,
    use_cpu=True, bf16=False, gradient_checkpointing=False, dataloader_num_workers=1,
    save_strategy="no", report_to="none",
)
processor = transformers.AutoProcessor.from_pretrained(os.environ["MODEL"])
processor.video_processor.do_sample_frames = False  # or it refuses every list of frames
trl.SFTTrainer(
    os.environ["MODEL"], settings, train_dataset=table, processing_class=processor
).train()
"""
COMMAND = recipe("transformers and TRL")


def train(folder, records, model, command):
    folder.mkdir()
    write_records(folder / "train.jsonl", [(record.tag, record.source) for record in records])
    (folder / "sft.py").write_text(SCRIPT)
    return jobs.train(command, folder, model)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return jobs.plant(tmp_path_factory.mktemp("planted") / "media", "image", "frames")


@pytest.fixture(scope="module")
def bare(tmp_path_factory, records, model):
    folder = tmp_path_factory.mktemp("bare") / "job"
    return train(folder, jobs.good(records), model, without_us(COMMAND))


@pytest.mark.parametrize("ranks", [1, 2])
def test_sft_trainer(tmp_path, records, model, bare, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"torchrun --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = COMMAND if ranks == 1 else COMMAND.replace(" python ", f" {launcher} ")
    calls = train(tmp_path / "ours", records, model, f"GLOO_SOCKET_IFNAME=lo {command}")
    assert len(calls) == ranks * math.ceil(len(records) / BATCH / ranks)
    jobs.assert_ledger_names(tmp_path / "ours", records)
    jobs.assert_same_bits(calls, bare, records)

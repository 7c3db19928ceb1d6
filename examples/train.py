"""Teaches a tiny Qwen3-VL to name colours, from a dataset with bad records planted in it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py OUTPUT
qwen-vl-safe report OUTPUT/ledger
"""

import json
import sys
from pathlib import Path

import torch
from colour_records import write_records
from tiny_qwen import make_model, make_processor
from transformers import Trainer, TrainingArguments, set_seed

from qwen_vl_safe import Collator, SafeDataset, prepare_inputs


class Conversations:
    """Media is loaded here, not in the collator, so that SafeDataset sees its failures."""

    def __init__(self, path, processor):
        self.records = [json.loads(line) for line in path.read_text().splitlines()]
        self.processor = processor

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        messages = self.records[index]["messages"]
        return prepare_inputs(self.processor, messages, labels="assistant", max_pixels=64 * 64)

    def modality(self, index):
        return self.records[index]["messages"][0]["content"][0]["type"]


def main(output):
    arguments = TrainingArguments(
        output_dir=str(output),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        dataloader_num_workers=2,
        remove_unused_columns=False,
        use_cpu=True,
        ddp_backend="gloo",
        logging_steps=10,
        save_strategy="no",
        report_to=[],
    )
    with arguments.main_process_first():
        if arguments.process_index == 0:
            write_records(output / "data")
    set_seed(0)
    processor = make_processor()
    conversations = Conversations(output / "data" / "train.jsonl", processor)
    dataset = SafeDataset(conversations, ledger=output / "ledger", group=conversations.modality)
    trainer = Trainer(make_model(processor), arguments, Collator(processor), dataset)
    trainer.train()
    trainer.state.save_to_json(output / f"rank{arguments.process_index}.json")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

"""Trains a tiny Qwen3-VL through one epoch of a dataset with bad records planted in it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py OUTPUT
qwen-vl-safe report OUTPUT/ledger
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from sample_media import jpeg_frames, write_clip
from tiny_qwen import make_model, make_processor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

from qwen_vl_safe import SafeDataset, prepare_inputs

RECORDS = 32
SMALL = {"min_pixels": 64 * 64, "max_pixels": 128 * 128}


def write_records(folder):
    """Even records hold a video and odd ones an image."""
    folder.mkdir(parents=True, exist_ok=True)
    clip = write_clip(folder / "clip.mkv").read_bytes()
    frames = jpeg_frames(4)
    files = {
        "photo.jpg": frames[0],
        "cut.jpg": frames[1][: len(frames[1]) // 2],
        "cut.mkv": clip[: len(clip) * 2 // 3],
        "page.mp4": b"<html>403 Forbidden</html>",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    planted = {
        2: [],
        5: "cut.jpg",
        8: "missing.mp4",
        12: ["photo.jpg", "cut.jpg"],
        17: "missing.jpg",
        20: "cut.mkv",
        26: "page.mp4",
        30: [],
    }
    with (folder / "train.jsonl").open("w") as out:
        for index in range(RECORDS):
            kind, name = ("image", "photo.jpg") if index % 2 else ("video", "clip.mkv")
            name = planted.get(index, name)
            source = (
                str(folder / name) if isinstance(name, str) else [str(folder / n) for n in name]
            )
            question = [{"type": kind, kind: source, **SMALL}, {"type": "text", "text": "What?"}]
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": f"Scene {index}."},
            ]
            out.write(json.dumps({"messages": messages}) + "\n")


@dataclass
class Conversations(torch.utils.data.Dataset):
    """Media is loaded here, not in the collator, so that SafeDataset sees its failures."""

    records: list
    processor: object

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return dict(prepare_inputs(self.processor, self.records[index]["messages"]))

    def modality(self, index):
        return self.records[index]["messages"][0]["content"][0]["type"]


@dataclass
class Collator:
    """Per-token values are padded. Patches, grids and rates of all samples are joined."""

    processor: object

    def __call__(self, samples):
        padding = {
            "input_ids": self.processor.tokenizer.pad_token_id,
            "attention_mask": 0,
            "mm_token_type_ids": 0,
        }
        batch = {}
        for key in dict.fromkeys(key for sample in samples for key in sample):
            values = [sample[key] for sample in samples if key in sample]
            if key in padding:
                batch[key] = pad_sequence([row[0] for row in values], True, padding[key])
            else:
                batch[key] = torch.cat(values)
        unlearned = [
            padding["input_ids"],
            self.processor.image_token_id,
            self.processor.video_token_id,
        ]
        batch["labels"] = batch["input_ids"].masked_fill(
            torch.isin(batch["input_ids"], torch.tensor(unlearned)), -100
        )
        return batch


def main(output):
    arguments = TrainingArguments(
        output_dir=str(output),
        num_train_epochs=1,
        per_device_train_batch_size=2,
        dataloader_num_workers=2,
        remove_unused_columns=False,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
        report_to=[],
    )
    with arguments.main_process_first():
        if arguments.process_index == 0:
            write_records(output / "data")
    lines = (output / "data" / "train.jsonl").read_text().splitlines()
    processor = make_processor()
    conversations = Conversations(list(map(json.loads, lines)), processor)
    dataset = SafeDataset(conversations, ledger=output / "ledger", group=conversations.modality)
    trainer = Trainer(make_model(processor), arguments, Collator(processor), dataset)
    result = trainer.train()
    outcome = {"steps": result.global_step, "loss": result.training_loss}
    (output / f"rank{arguments.process_index}.json").write_text(json.dumps(outcome))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

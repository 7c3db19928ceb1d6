"""Teaches a tiny Qwen3-VL to name colours, from a JSON Lines file with bad records planted in it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py OUTPUT
qwen-vl-safe report OUTPUT/ledger

If OUTPUT holds a checkpoint, the run goes on from it.
"""

import sys
from pathlib import Path

import torch
from colour_records import write_records
from tiny_qwen import make_model, make_processor
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from qwen_vl_safe import ChatDataset, Collator, accept_compact

PACK_TOKENS = 256


def train(output):
    arguments = TrainingArguments(
        output_dir=str(output),
        max_steps=90,
        per_device_train_batch_size=1,  # one pack
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        dataloader_num_workers=2,
        use_cpu=True,
        ddp_backend="gloo",
        logging_steps=10,
        save_steps=40,
        report_to=[],
    )
    with arguments.main_process_first():
        if arguments.process_index == 0:
            write_records(output / "data")
    set_seed(0)
    processor = make_processor()
    model = accept_compact(make_model(processor), processor)
    dataset = ChatDataset(
        output / "data" / "train.jsonl",
        processor,
        pack_to=PACK_TOKENS,
        ledger=output / "ledger",
        compact=True,
        max_pixels=64 * 64,
    )
    collator = Collator(processor, config=model.config, padding_free=True, blank_image=True)
    trainer = Trainer(model, arguments, collator, dataset)
    if trainer.is_world_process_zero():
        full = sum(dataset.lengths) / (len(dataset) * PACK_TOKENS)
        print(f"{len(dataset)} packs, {full:.1%} full")
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    trainer.save_model()
    trainer.state.save_to_json(output / f"rank{arguments.process_index}.json")


if __name__ == "__main__":
    train(Path(sys.argv[1]).absolute())
    torch.distributed.destroy_process_group()

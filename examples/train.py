"""Teaches a tiny Qwen3-VL to name colours, from a mix of five datasets with some bad records.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py OUTPUT
qwen-vl-safe report OUTPUT/ledger

It trains on GPUs if there is one for each process, and otherwise on the CPU. OUTPUT/check.html
shows what the model is taught. If OUTPUT holds a checkpoint, the run goes on.
"""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import look_alikes
import torch
from tiny_qwen import TEMPLATE_WITH_TOOLS, make_model, make_processor
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from qwen_vl_safe import ChatDataset, Collator, accept_compact, check_dataset

PACK_TOKENS = 512
BUDGET = {"max_pixels": 64 * 64, "min_pixels": 64 * 64}


def download(output):
    look_alikes.write_mix(output / "train", size=80, seed=0)
    look_alikes.spoil(output / "train")
    look_alikes.write_mix(output / "test", size=8, seed=1)


def check(output, processor):
    processor.save_pretrained(output)
    findings = check_dataset(
        output / "train/mix.yaml",
        processor=output,
        lengths=output / "lengths.jsonl",
        html=output / "check.html",
        workers=1,
        **BUDGET,
    )
    for finding in findings:
        print(f"{finding.dataset}, record {finding.record}: {finding.kind}")


def evaluate(mix, model, processor):
    prompts = ChatDataset(mix, processor, add_generation_prompt=True, **BUDGET)
    batch = Collator(processor)(list(prompts))
    batch = {name: values.to(model.device) for name, values in batch.items()}
    tokens = model.eval().generate(**batch, max_new_tokens=80, do_sample=False)
    new_tokens = tokens[:, batch["input_ids"].shape[1] :]
    asked, right = Counter(), Counter()
    for number, text in enumerate(processor.batch_decode(new_tokens, skip_special_tokens=True)):
        reference = prompts.reference(number)
        name = reference["dataset"].partition(":")[0]  # a shard's own name follows
        asked[name] += 1
        right[name] += is_right(text, reference["answer"])
    for name in asked:
        print(f"{name}: {right[name]} of {asked[name]} right")


def is_right(text, answer):
    if isinstance(answer, str):
        return text == answer
    return re.findall("<tool_call>(.*?)</tool_call>", text) == list(map(json.dumps, answer))


def train(output):
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])  # one for each rank
    arguments = TrainingArguments(
        output_dir=str(output),
        max_steps=120,
        per_device_train_batch_size=1,  # one pack
        learning_rate=1e-2,
        dataloader_num_workers=2,
        use_cpu=not has_gpus,
        ddp_backend="nccl" if has_gpus else "gloo",
        logging_steps=10,
        save_steps=55,
        report_to=[],
    )
    processor = make_processor(chat_template=TEMPLATE_WITH_TOOLS)
    with arguments.main_process_first():
        if not (output / "check.html").exists():
            download(output)
            check(output, processor)
    set_seed(0)
    model = accept_compact(make_model(processor), processor)
    dataset = ChatDataset(
        output / "train/mix.yaml",
        processor,
        lengths=output / "lengths.jsonl",
        pack_to=PACK_TOKENS,
        ledger=output / "ledger",
        compact=True,
        **BUDGET,
    )
    collator = Collator(processor, config=model.config, padding_free=True, blank_image=True)
    trainer = Trainer(model, arguments, collator, dataset)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    trainer.save_model()
    trainer.state.save_to_json(output / f"rank{arguments.process_index}.json")
    if trainer.is_world_process_zero():
        full = sum(dataset.lengths) / (len(dataset) * PACK_TOKENS)
        print(f"{len(dataset)} packs, {full:.1%} full")
        evaluate(output / "test/mix.yaml", model, processor)


if __name__ == "__main__":
    train(Path(sys.argv[1]).absolute())
    torch.distributed.destroy_process_group()

"""One epoch of each trainer's data path: its real dataset, its tokenising and its collator.

Each function runs in its trainer's environment. It takes the records' files, sets the trainer up
with its own default budgets, and returns a function that yields the epoch's batches.
"""

import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

MODEL, BATCH_SIZE = "model", 4
QUESTION, ANSWER = "What is shown here?", "A landscape, with something that moves across it."
ROBOT_SAMPLES = 40


def kind_of(path):
    return "video" if path.endswith(".mp4") else "image"


def batches(dataset, collator):
    import torch

    return torch.utils.data.DataLoader(dataset, BATCH_SIZE, collate_fn=collator)


def write_records(records):
    """Under a name of this process's own, so that the two sides share no tokenised dataset."""
    path = Path(f"train{os.getpid()}.jsonl")
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tagged(path):
    messages = [
        {"role": "user", "content": f"<{kind_of(path)}>{QUESTION}"},
        {"role": "assistant", "content": ANSWER},
    ]
    return {"messages": messages, "images": [], "videos": [], f"{kind_of(path)}s": [path]}


def swift(paths):
    import swift
    from swift.dataset import LazyLLMDataset

    os.environ["IMAGE_MAX_TOKEN_NUM"] = "1024"  # as in its examples; the default has no real limit
    model, processor = swift.get_model_processor(MODEL, model_type="qwen3_vl", use_hf=True)
    template = swift.get_template(processor, template_type="qwen3_vl", max_length=10**6)
    template.set_mode("train")
    template.model = model
    rows, _ = swift.load_dataset([str(write_records(map(tagged, paths)))], use_hf=True)
    dataset = LazyLLMDataset(rows, template.encode, strict=True)
    return lambda: batches(dataset, template.data_collator)


def llamafactory(paths):
    from llamafactory import data, hparams, model

    tags = {"role_tag": "role", "content_tag": "content"}
    tags |= {"user_tag": "user", "assistant_tag": "assistant"}
    columns = {name: name for name in ("messages", "images", "videos")}
    file = write_records(map(tagged, paths)).absolute()
    info = {"file_name": str(file), "formatting": "sharegpt", "columns": columns, "tags": tags}
    (folder := Path(file.stem)).mkdir(exist_ok=True)
    (folder / "dataset_info.json").write_text(json.dumps({"train": info}))
    model_args, data_args, training_args, tuning_args, _ = hparams.get_train_args(
        {"model_name_or_path": MODEL, "template": "qwen3_vl_nothink", "stage": "sft"}
        | {"dataset": "train", "dataset_dir": str(folder), "overwrite_cache": True}
        | {"output_dir": str(folder), "use_cpu": True, "report_to": "none"}
    )
    parts = model.load_tokenizer(model_args)
    template = data.get_template_and_fix_tokenizer(parts["tokenizer"], data_args)
    network = model.load_model(parts["tokenizer"], model_args, tuning_args)
    collator = data.SFTDataCollatorWith4DAttentionMask(template=template, model=network, **parts)

    # The steps of get_dataset, but for hashing the tokenizer, which takes a second for any dataset.
    rows = data.loader._get_merged_dataset(["train"], model_args, data_args, training_args, "sft")
    encode = data.loader._get_dataset_processor(data_args, "sft", template, **parts)
    mapping = {"batched": True, "remove_columns": rows.column_names, "keep_in_memory": True}

    def epoch():
        encoded = rows.map(
            encode.preprocess_dataset,
            new_fingerprint="epoch",
            load_from_cache_file=False,
            **mapping,
        )
        return batches(encoded, collator)

    return epoch


def trl(paths, as_column=False):
    import datasets
    import transformers
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    table = datasets.Dataset.from_list([{"messages": messages, "images": [p]} for p in paths])
    if as_column:
        table = table.cast_column("images", datasets.List(datasets.Image()))
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    collator = DataCollatorForVisionLanguageModeling(processor)
    return lambda: batches(table, collator)


def qwen_vl_finetune(paths):
    import transformers
    from qwenvl import data
    from qwenvl.data.data_processor import make_supervised_data_module
    from qwenvl.train.argument import DataArguments

    def record(path):
        question = {"from": "human", "value": f"<{kind_of(path)}>{QUESTION}"}
        return {kind_of(path): path, "conversations": [question, {"from": "gpt", "value": ANSWER}]}

    file = write_records(map(record, paths))
    data.data_dict["train"] = {"annotation_path": str(file), "data_path": ""}
    settings = vars(DataArguments(dataset_use="train", data_flatten=True))
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    made = make_supervised_data_module(processor, SimpleNamespace(**settings, model_type="qwen3vl"))
    return lambda: batches(made["train_dataset"], made["data_collator"])


def lerobot(root):
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    # As lerobot-train makes it.
    dataset = LeRobotDataset("me/robot", root=root, video_backend="torchcodec", return_uint8=True)
    chosen = random.Random(0).sample(range(len(dataset)), ROBOT_SAMPLES)
    return lambda: batches(torch.utils.data.Subset(dataset, chosen), None)

import json

from tests.frameworks.real.recipes import compare_runs, tagged_record, write_records

DATASET_INFO = {
    "file_name": "train.jsonl",
    "formatting": "sharegpt",
    "columns": {"messages": "messages", "images": "images", "videos": "videos"},
    "tags": {
        "role_tag": "role",
        "content_tag": "content",
        "user_tag": "user",
        "assistant_tag": "assistant",
    },
}
SETTINGS = {
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "template": "qwen3_vl_nothink",
    "dataset": "train",
    "dataset_dir": ".",
    "output_dir": "output",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
    "dataloader_num_workers": 1,
    "disable_gradient_checkpointing": True,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
}


def test_train(tmp_path, files, model):
    def write_dataset(folder, names):
        write_records(folder / "train.jsonl", [tagged_record(files / name) for name in names])
        (folder / "dataset_info.json").write_text(json.dumps({"train": DATASET_INFO}))
        (folder / "sft.yaml").write_text(json.dumps({**SETTINGS, "model_name_or_path": str(model)}))

    compare_runs(
        "LLaMA-Factory",
        "",
        write_dataset,
        tmp_path,
        model,
        ["clear.png", "bt709.mp4", "rotated.mp4"],
    )

from tests.frameworks.real.recipes import compare_runs, write_records

# Images come in both of TRL's ways: decoded by `datasets`, and as paths in the conversation.
SCRIPT = """
import json, os
import datasets, trl

def record(path):
    kind = "video" if path.endswith(".mp4") else "image"
    in_column = path.endswith(".jpg") and "grey" not in path
    part = {"type": kind} if in_column else {"type": kind, kind: path}
    messages = [
        {"role": "user", "content": [part, {"type": "text", "text": os.path.basename(path)}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Bars."}]},
    ]
    return {"messages": json.dumps(messages), "images": [path] if in_column else []}

table = datasets.Dataset.from_list([record(json.loads(line)) for line in open("paths.jsonl")])
table = table.cast_column("images", datasets.List(datasets.Image()))
table.set_transform(lambda rows: {**rows, "messages": list(map(json.loads, rows["messages"]))})
settings = trl.SFTConfig(
    "output", num_train_epochs=1, per_device_train_batch_size=1, max_length=None, use_cpu=True,
    bf16=False, gradient_checkpointing=False, dataloader_num_workers=1, save_strategy="no",
    report_to="none",
)
trl.SFTTrainer(os.environ["MODEL"], settings, train_dataset=table).train()
"""


def test_sft_trainer(tmp_path, files, model):
    def write_dataset(folder, names):
        write_records(folder / "paths.jsonl", [str(files / name) for name in names])
        (folder / "sft.py").write_text(SCRIPT)

    compare_runs("transformers and TRL", "", write_dataset, tmp_path, model)

import socket

import pytest
import transformers

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, shell, write_records

SCRIPT = """
import json, os
import datasets, trl

table = datasets.Dataset.from_list([json.loads(line) for line in open("train.jsonl")])
if os.environ["FORM"] == "column":
    table = table.cast_column("image", datasets.Image())
ranks = int(os.environ.get("WORLD_SIZE", 1))
is_stream = os.environ["FORM"] == "stream"

def reward(completions, id, trainer_state, **_):
    with open("groups", "a") as file:
        print(trainer_state.global_step, *id, file=file)
    return [float(len(str(each))) for each in completions]

settings = trl.GRPOConfig(
    "output", max_steps=len(table), per_device_train_batch_size=4 // ranks,
    num_generations=4, max_completion_length=2, use_cpu=True, bf16=False, shuffle_dataset=False,
    gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True,
    generation_kwargs={"suppress_tokens": json.loads(os.environ["MARKERS"])},
)
table = table.to_iterable_dataset() if is_stream else table
trl.GRPOTrainer(os.environ["MODEL"], reward, settings, table).train()
"""
COMMAND = recipe("transformers and TRL")
QUESTION = {"type": "text", "text": "What is this?"}


def train(folder, model, rows, form, command=COMMAND):
    write_records(folder / "train.jsonl", rows)
    (folder / "sft.py").write_text(SCRIPT)
    markers = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(jobs.MARKERS)
    return shell(command, folder, MODEL=model, MARKERS=markers, FORM=form, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize(
    ("form", "ranks"), [("column", 1), ("path", 1), ("path", 2), ("stream", 1)]
)
def test_a_dead_record_is_replaced_for_its_whole_group(tmp_path, model, form, ranks):
    records = jobs.plant(tmp_path / "media", "image")
    prompt = [{"role": "user", "content": QUESTION["text"]}]
    rows = [{"id": f"r{n}", "prompt": prompt, "image": r.source} for n, r in enumerate(records)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"torchrun --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = COMMAND if ranks == 1 else COMMAND.replace(" python ", f" {launcher} ")
    log = train(tmp_path, model, rows, form, command)
    jobs.assert_whole_groups(tmp_path, records, is_numbered=form != "stream")
    if form == "column":
        said = [line.split()[0] for line in log.splitlines() if line.strip()]
        assert (said.count("skipped"), said.count("repaired")) == (3, 1)


def test_it_is_stopped_before_it_trains_on_a_video_that_it_would_not_see(tmp_path, model):
    (clip,) = jobs.good(jobs.plant(tmp_path / "media", "video"))
    prompt = [{"role": "user", "content": [{"type": "video", "video": clip.source}, QUESTION]}]
    command = f"! {COMMAND.replace(' --skip', '')}"
    log = train(tmp_path, model, [{"id": "r0", "prompt": prompt}], "path", command)
    assert "does not give the model a video's pixels" in log and not (tmp_path / "groups").exists()

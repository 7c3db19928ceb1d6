"""examples/train.py, on two ranks."""

import json
import os
import re
import socket

import pytest
import torch

from tests.support.calls import ROOT, python

# One launch does both runs, since starting the ranks costs as much as training.
TWICE = """
import shutil, sys
from pathlib import Path
import torch
sys.path.insert(0, sys.argv[1])
from train import train

whole, resumed = Path(sys.argv[2], "whole"), Path(sys.argv[2], "resumed")
train(whole)
if torch.__version__ >= "2.6":  # below it, transformers refuses to load an optimizer's state
    if torch.distributed.get_rank() == 0:
        others = shutil.ignore_patterns("checkpoint-55", "checkpoint-120")
        shutil.copytree(whole, resumed, ignore=others)
        (resumed / "model.safetensors").unlink()
    torch.distributed.barrier()
    train(resumed)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_it_learns_past_bad_records_and_resumes_to_the_same_weights(tmp_path):
    for name in ("accelerate", "pyarrow", "yaml"):
        pytest.importorskip(name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (script := tmp_path / "twice.py").write_text(TWICE)
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = python(*launch.split(), script, ROOT / "examples", tmp_path, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr[-5000:]
    assert 95 <= float(re.search(r"([\d.]+)% full", done.stdout)[1]) <= 100

    whole = tmp_path / "whole"
    outcomes = [json.loads((whole / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [outcome["global_step"] for outcome in outcomes] == [120, 120]
    scores = re.findall(r"(\w+): (\d+) of (\d+) right", done.stdout)[:5]
    assert [name for name, *_ in scores] == ["finevision", "onevision", "video", "frames", "agent"]
    # Blind, a model must guess one of four answers.
    assert all(int(right) >= 0.75 * int(asked) for _, right, asked in scores), scores

    files = (whole / "ledger").glob("*.jsonl")
    ledger = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    noted = {
        (e["dataset"], e["record"], e["kind"]) for e in ledger if e["kind"] != "frames_replaced"
    }
    assert noted == {
        ("video", 3, "MediaNotFoundError"),
        ("video", 8, "DecodeError"),
        ("frames", 5, "truncated"),
    }
    assert all(f"{name}, record {number}: {kind}" in done.stdout for name, number, kind in noted)
    assert "&lt;tool_call&gt;" in (whole / "check.html").read_text("utf-8")

    if torch.__version__ >= "2.6":
        weights = [
            (tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "resumed")
        ]
        assert weights[0] == weights[1]
        assert not (tmp_path / "resumed" / "checkpoint-55").exists()  # it did not start anew

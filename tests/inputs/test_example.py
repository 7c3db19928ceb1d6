"""examples/train.py, on two ranks."""

import json
import math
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
        shutil.copytree(whole / "checkpoint-80", resumed / "checkpoint-80")
    torch.distributed.barrier()
    train(resumed)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_it_learns_past_bad_records_and_resumes_to_the_same_weights(tmp_path):
    pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (script := tmp_path / "twice.py").write_text(TWICE)
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = python(*launch.split(), script, ROOT / "examples", tmp_path, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr[-5000:]
    assert 95 <= float(re.search(r"([\d.]+)% full", done.stdout)[1]) <= 100

    whole = tmp_path / "whole"
    outcomes = [json.loads((whole / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [outcome["global_step"] for outcome in outcomes] == [90, 90]
    losses = [entry["loss"] for entry in outcomes[0]["log_history"] if "loss" in entry]
    # Blind, a model must guess one of four answers, each of five tokens.
    assert losses[-1] < math.log(4) / 5 / 2 < losses[0]

    lines = (
        line for file in (whole / "ledger").iterdir() for line in file.read_text().splitlines()
    )
    ledger = list(map(json.loads, lines))
    assert {(e["record"], e["kind"]) for e in ledger if e["kind"] != "frames_replaced"} == {
        *((2, "EmptyVideoError"), (30, "EmptyVideoError"), (8, "MediaNotFoundError")),
        *((17, "MediaNotFoundError"), (26, "DecodeError")),
        *((5, "truncated"), (12, "truncated"), (20, "truncated")),
    }
    assert {entry["rank"] for entry in ledger} == {0, 1}

    if torch.__version__ >= "2.6":
        weights = [
            (tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "resumed")
        ]
        assert weights[0] == weights[1]
        assert not (tmp_path / "resumed" / "checkpoint-40").exists()  # it did not start anew

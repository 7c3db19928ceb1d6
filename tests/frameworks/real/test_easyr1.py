"""EasyR1's dataset and workers, from the checkout of hiyouga/EasyR1 that $EASY_R1 names."""

import json
import os
import sys

import pytest

from tests.frameworks import media
from tests.frameworks.real.recipes import shell, write_records
from tests.support.encoding import encode

CHECKOUT = os.environ.get("EASY_R1")
PROGRAM = """
import ast, json, os, re, types
import numpy as np, transformers
from verl.utils import dataset

def function(path, name):
    '''The workers' modules need Ray, vLLM and a GPU, and these functions of theirs do not.'''
    tree = ast.parse(open(os.path.join(os.environ["EASY_R1"], path)).read())
    (node,) = [each for each in ast.walk(tree) if getattr(each, "name", None) == name]
    names = {**vars(dataset), "DataProto": None}
    exec(ast.unparse(node), names)
    return names[name]

processor = transformers.AutoProcessor.from_pretrained(os.environ["MODEL"])
limits = {"min_pixels": 100 * 100, "max_pixels": 200 * 200, "video_fps": 2.0}
(row,) = dataset.RLHFDataset(
    "train.jsonl", processor.tokenizer, processor, max_prompt_length=8192,
    filter_overlong_prompts_workers=1, **limits,
)
data = types.SimpleNamespace(
    meta_info=limits, non_tensor_batch={"uid": ["a"], "multi_modal_data": [row["multi_modal_data"]]}
)
worker = types.SimpleNamespace(_cache={}, processor=processor)
function("verl/workers/fsdp_workers.py", "_process_multi_modal_inputs")(worker, data)
(grid,) = data.non_tensor_batch["multi_modal_inputs"][0]["video_grid_thw"]
for_rollout = function("verl/workers/rollout/vllm_rollout_spmd.py", "_process_multi_modal_data")
((frames, _),) = for_rollout(row["multi_modal_data"], **limits, return_video_metadata=True)["video"]
text = processor.decode(row["input_ids"])
seen = {
    "frames": [len(frames), 2 * int(grid[0])],
    "tokens": [text.count("<|video_pad|>"), int(grid.prod()) // 4],
    "times": list(map(float, re.findall(r"<([0-9.]+) seconds>", text))),
}
json.dump(seen, open("seen.json", "w"))
"""


@pytest.mark.skipif(not CHECKOUT, reason="needs $EASY_R1")
def test_its_dataset_and_its_workers_agree_and_get_every_frame(tmp_path, model):
    encode(tmp_path / "clip.mp4", [n % 200 for n in range(310)], ms=range(0, 31_000, 100))
    record = {"prompt": "<video>What is this?", "videos": ["clip.mp4"], "answer": "Bars."}
    write_records(tmp_path / "train.jsonl", [record])
    (tmp_path / "program.py").write_text(PROGRAM)
    path = os.pathsep.join(filter(None, [CHECKOUT, os.environ.get("PYTHONPATH")]))
    run = f"{sys.executable} -m qwen_vl_safe run --ledger ledger"
    log = shell(f"{run} -- {sys.executable} program.py", tmp_path, PYTHONPATH=path, MODEL=model)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["frames"] == [62, 62] and seen["tokens"][0] == seen["tokens"][1]
    assert len(seen["times"]) == 31 and seen["times"][-1] == pytest.approx(30.6, abs=0.2)
    assert "gets all 62" in log and "and not 5" in log
    assert {line["kind"] for line in media.ledger_lines(tmp_path / "ledger", "repair")} == {
        "metadata_added"
    }

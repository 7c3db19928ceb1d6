"""Pickles of training objects that a release wrote. They are never edited."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe

pytest.importorskip("transformers")
from examples import tiny_qwen

STORED = Path(__file__).parent / "stored" / "pickles-24a99b2"


def unpickled(name, processor):
    """transformers' pickles do not cross its releases, so these leave the processor out."""
    with (STORED / f"{name}.pickle").open("rb") as file:

        class WithProcessor(pickle.Unpickler):
            def persistent_load(self, _):
                return processor

        return WithProcessor(file).load()


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="it names its files by that folder")
def test_a_chat_dataset_from_a_file_keeps_its_packs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 64), "red").save("red.png")
    question = {"role": "user", "content": "<image>Which colour?"}
    answers = [{"role": "assistant", "content": "Red" + "!" * n} for n in range(5)]
    rows = [{"messages": [question, answer], "images": ["red.png"]} for answer in answers]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dataset = unpickled("chat-dataset", tiny_qwen.make_processor())
    lengths = [[len(sample["input_ids"][0]) for sample in pack] for pack in dataset]
    assert lengths == [[47, 46], [45, 44], [43]] and dataset.lengths == [93, 89, 43]


def test_a_vision_tower_still_expands_compact_pixels():
    processor = tiny_qwen.make_processor()
    tower = unpickled("compact-model", processor)
    tower.forward = lambda pixels, grids: pixels
    image = Image.effect_noise((64, 96), 80).convert("RGB")
    messages = [{"role": "user", "content": [{"type": "image", "image": image}]}]
    compact = safe.prepare_inputs(processor, messages, compact=True)
    floats = safe.prepare_inputs(processor, messages)["pixel_values"]
    expanded = tower(compact["pixel_values"], compact["image_grid_thw"])
    assert torch.allclose(expanded, floats, atol=1e-5)  # its table is from another transformers

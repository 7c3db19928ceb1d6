"""unsloth trains only on a GPU, so this runs its loader and its collator."""

import pytest
import torch

from tests.frameworks import media
from tests.frameworks.real.recipes import recipe, shell, without_us

SCRIPT = """
import os, torch, transformers
from unsloth_zoo.vision_utils import UnslothVisionDataCollator

processor = transformers.AutoProcessor.from_pretrained(os.environ["MODEL"])
model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(os.environ["MODEL"])
collate = UnslothVisionDataCollator(model, processor, max_seq_length=4096, resize="max")
batches = {}
for path in os.environ["PATHS"].split():
    kind = "video" if path.endswith(".mp4") else "image"
    in_column = path.endswith(".png")
    part = {"type": kind} if in_column else {"type": kind, kind: path}
    if path.endswith("rotated.mp4"):
        part.update(video_start=0.5, video_end=2.5)
    messages = [
        {"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Bars."}]},
    ]
    record = {"messages": messages, **({"images": [path]} if in_column else {})}
    batches[os.path.basename(path)] = dict(collate([record]))
torch.save(batches, "batches.pt")
"""


@pytest.fixture
def batches(tmp_path, files, model):
    def run(command, names):
        (tmp_path / "finetune.py").write_text(SCRIPT)
        paths = " ".join(str(files / name) for name in names)
        shell(command, tmp_path, MODEL=model, PATHS=paths, UNSLOTH_ZOO_DISABLE_GPU_INIT=1)
        return torch.load(tmp_path / "batches.pt")

    return run


def test_the_collator(batches, tmp_path):
    bare = batches(without_us(recipe("unsloth")), media.GOOD)
    ours = batches(recipe("unsloth"), media.GOOD + media.CUT)
    for name, theirs in bare.items():
        assert all(torch.equal(ours[name][key], theirs[key]) for key in theirs), name
    assert media.files_named(tmp_path / "ledger", "repair", "refusal") == set(media.CUT)
    (count,) = media.ledger_lines(tmp_path / "ledger", "loaded")
    assert count["items"] == len(ours)

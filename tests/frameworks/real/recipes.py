"""The recipes of docs/frameworks.md, and what the model was given when one ran."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

from tests.frameworks import media

_HERE = Path(__file__).parent
_PAGE = _HERE.parents[2] / "docs" / "frameworks.md"


def recipe(heading, language="sh"):
    section = _PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)\n```", section, re.DOTALL)[1]


def without_us(command):
    return command.partition(" -- ")[2]


def shell(command, folder, **variables):
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=folder,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def model_inputs(command, folder, model):
    """Run the command, and return the inputs of each call of the model that had pixels."""
    import torch

    (saved := folder / "inputs").mkdir()
    output = shell(command, folder, MODEL=model, MODEL_INPUTS=saved, PYTHONPATH=_HERE / "spy")
    print(output[-4000:])  # shown if the test fails: lmms-eval exits with 0 after an error
    return [torch.load(file) for file in saved.iterdir()]


def digest(inputs):
    parts = (inputs[key].double().numpy().tobytes() for key in sorted(inputs))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def compare_runs(heading, flags, write_dataset, tmp_path, model, misread=()):
    """Run a recipe on all the files, and its bare command on the good ones.

    Both must agree, but for the good files that the bare command misreads.
    """
    runs = {}
    command = f"{recipe(heading)} {flags}"
    for way, line, names in (
        ("ours", command, media.GOOD + media.CUT),
        ("bare", without_us(command), media.GOOD),
    ):
        (tmp_path / way).mkdir()
        write_dataset(tmp_path / way, names)
        inputs = model_inputs(line, tmp_path / way, model)
        runs[way] = {digest(each): each for each in inputs}
        assert len(runs[way]) == len(names), way
    assert len(runs["bare"].keys() - runs["ours"].keys()) == len(misread)
    ledger = tmp_path / "ours" / "ledger"
    assert media.files_named(ledger, "repair") == set(media.CUT)
    assert not media.ledger_lines(ledger, "refusal")
    assert "Loaded " in shell("qwen-vl-safe report ledger", tmp_path / "ours")
    return list(runs["ours"].values())


def tagged_record(path):
    """The layout that ms-swift, LLaMA-Factory and verl share."""
    kind = "video" if path.suffix == ".mp4" else "image"
    messages = [
        {"role": "user", "content": f"<{kind}>What is in {path.name}?"},
        {"role": "assistant", "content": "Bars."},
    ]
    return {"messages": messages, "images": [], "videos": [], f"{kind}s": [str(path)]}

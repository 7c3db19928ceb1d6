"""The rule: a stand-in only where a model trains, and never in a result."""

import ast
import json
import os

import pytest

from tests.support.calls import ROOT, python

pytestmark = pytest.mark.slow

# Read, and not imported, since it imports three frameworks.
SHAPES = {
    node.name: node.decorator_list[0].id == "finishes"
    for node in ast.parse((ROOT / "tests/skipping/loops.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list
}
# The way, the workers, and the bad record: in the first batch, or in the second.
SETTINGS = [("--skip", 0, 0), ("--skip", 1, 3), ("ChatDataset", 1, 0), ("ChatDataset", 0, 3)]
CASES = [(name, *settings) for name in SHAPES for settings in SETTINGS]


@pytest.fixture(scope="module")
def outcomes():
    for package in ("accelerate", "lightning", "transformers"):
        if python("-c", f"import importlib.metadata as m; m.version('{package}')").returncode:
            pytest.skip(f"{package} is not installed")
    variables = {name: value for name, value in os.environ.items() if "QWEN_VL_SAFE" not in name}
    done = python("-m", "tests.skipping.loops", json.dumps(CASES), cwd=ROOT, env=variables)
    assert done.returncode == 0, done.stderr
    lines = (line for line in done.stdout.splitlines() if line.startswith("outcome "))
    pairs = (json.loads(line.removeprefix("outcome ")) for line in lines)
    return {tuple(case): outcome for case, outcome in pairs}


@pytest.mark.timeout(900)
def test_every_shape_of_loop(outcomes):
    assert len(SHAPES) >= 20 and outcomes.keys() == set(CASES)
    wrong = {case: fault for case in CASES if (fault := fault_in(case, outcomes[case]))}
    assert not wrong, "\n".join(f"{case}: {fault}" for case, fault in wrong.items())


def fault_in(case, outcome):
    name, _, _, bad = case
    kept, error = outcome["kept"], outcome["error"]
    if SHAPES[name]:
        return error and error["trace"]
    if kept != list(range(len(kept))) or len(kept) > bad:
        return f"it kept the results of {kept}"
    if error is None:
        return "it raised nothing"
    advice = "--write-clean" if name.startswith("trainer_predict") else "--skip-always"
    is_right = error["type"] == "MediaNotFoundError" and "gone.png" in error["text"]
    return None if is_right and advice in error["text"] else error["trace"]

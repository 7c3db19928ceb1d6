"""A command imports only what it needs."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "words", [["report", "."], ["cache", "."], ["run", "--", sys.executable, "-c", ""]]
)
def test_light_commands_start_without_the_media_libraries(tmp_path, words):
    command = [sys.executable, "-X", "importtime", "-m", "qwen_vl_safe", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert imported.isdisjoint({"numpy", "PIL", "av", "torch", "tqdm"})

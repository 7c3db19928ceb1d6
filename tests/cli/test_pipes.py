"""A command whose reader has gone, as under ``| head``."""

import os
import subprocess

import pytest

from tests.support.calls import command


def into_a_closed_pipe(*arguments, **keywords):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        keywords = {"stderr": subprocess.PIPE, "capture_output": False, **keywords}
        return command(*arguments, stdout=pipe, **keywords)


@pytest.mark.parametrize("line", ["--help", pytest.param("doctor", marks=pytest.mark.slow)])
def test_there_is_no_traceback(line):
    done = into_a_closed_pipe(line)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_files_are_written_and_the_verdict_stands(tmp_path, jpeg):
    (tmp_path / "good.jpg").write_bytes(jpeg())
    (records := tmp_path / "data.jsonl").write_text(
        '{"image": "good.jpg"}\n{"image": "gone.jpg"}\n'
    )
    clean = tmp_path / "clean.jsonl"
    arguments = ("check", records, "--write-clean", clean, "--report", tmp_path / "report.jsonl")
    assert into_a_closed_pipe(*arguments, stderr=subprocess.STDOUT).returncode == 1
    assert clean.read_text() == '{"image": "good.jpg"}\n'

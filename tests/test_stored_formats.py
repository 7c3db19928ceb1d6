"""Files that earlier releases wrote. They are never edited; a new version adds new ones."""

from pathlib import Path

import pytest

from qwen_vl_safe._bench.results import Run
from qwen_vl_safe.cli.main import main

STORED = Path(__file__).parent / "stored"


def test_ledger_v1(capsys):
    assert main(["report", str(STORED / "ledger-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "1 skips and 1 repairs" in out
    assert "record 1 (id b): absent.jpg: no such file [MediaNotFoundError]" in out
    assert "record 0 (id a): cut.jpg: the JPEG is cut off" in out


def test_check_report_v1(capsys):
    assert main(["report", str(STORED / "check-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "record 1 (line 2): /tmp/data/absent.jpg: no such file" in out
    assert "3 records with 3 images and videos: 2 usable, 1 unusable" in out
    assert "Video seconds: min 6" in out and "did not finish" not in out


def test_benchmark_v1(tmp_path):
    run = Run.load(STORED / "bench-v1.json")
    assert run.results[0].entry("ours").max_error == 0 and "| ours fast" in run.markdown()
    run.save(tmp_path / "again.json")
    assert Run.load(tmp_path / "again.json") == run


@pytest.mark.parametrize("name", ["ledger-v1.jsonl", "check-v1.jsonl"])
def test_a_later_version_is_refused_rather_than_misread(tmp_path, capsys, name):
    (tmp_path / name).write_text(
        (STORED / name).read_text().replace('"version": 1', '"version": 99')
    )
    assert main(["report", str(tmp_path)]) == 2
    assert "upgrade qwen-vl-safe" in capsys.readouterr().err

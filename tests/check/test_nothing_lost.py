"""Damaged tables, killed workers and full disks: no record goes missing or is blamed wrongly."""

import gzip
import io
import json
import os
import random
import re
import resource
import signal

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._datasets.findings import CleanSelection, CopyFormat
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.rows import Flaw, Row
from qwen_vl_safe._runtime import processes
from tests.support.server import reply

RECORDS = [
    {
        "id": number,
        "conversations": [
            {"from": "human", "value": '<image> {"a": [1]}, 世界'},
            *[{"from": "gpt", "value": "Yes."}] * (number % 2),
        ],
        "image": "media/good.jpg",
    }
    for number in range(12)
]
# What stands before, between and after the records, and each record's indent.
STYLES = {
    "one line": ("[", ", ", "]", None),
    "a record a line": ("[\n", ",\n", "\n]\n", None),
    "indented": ("[\n  ", ",\n  ", "\n]\n", 2),
    "flush left": ("[\n", ",\n", "\n]", 0),
    "cuddled": ("[", ", ", "]", 2),
    "lines": ("", "\n", "\n", None),
}


def laid_out(style):
    """The text, and where each record lies in it."""
    text, between, closing, indent = STYLES[style]
    spans = []
    for record in RECORDS:
        own = json.dumps(record, indent=indent, ensure_ascii=False)
        own = own.replace("\n", "\n  ") if style == "indented" else own
        spans.append((len(text), len(text) + len(own)))
        text += own + between
    return text.removesuffix(between) + closing, spans


def parses(text, by_line):
    try:
        for each in [line for line in text.split("\n") if line.strip(" ")] if by_line else [text]:
            json.loads(each)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("style", STYLES)
def test_every_good_record_is_kept_or_accounted_for(tmp_path, style):
    whole, spans = laid_out(style)
    rng, path = random.Random(style), tmp_path / "data.json"
    edges = [
        edge + step for span in spans for edge in span for step in (-1, 0, 1) if edge + step > 0
    ]
    for _ in range(400):
        start = rng.choice([rng.randrange(len(whole)), rng.choice(edges), 0, len(whole) - 1])
        removed = rng.choice([0, 0, 1, 1, 2, 30, 300, len(whole)])
        added = rng.choice(["", "", *'",{}[]\\\n\0\x1a\xa0x', "}{", "],"])
        text = whole[:start] + added + whole[start + removed :]
        path.write_bytes(text.encode())
        table = TextFile(path)
        entries = list(table.entries())
        rows = [each for each in entries if isinstance(each, Row)]
        flaws = [each for each in entries if isinstance(each, Flaw)]
        broken = [row for row in rows if row.error]
        assert table.count() == len(rows)
        assert broken or flaws or parses(text, table.by_line), text
        assert not (parses(text, style == "lines") and (broken or flaws)), text
        if any(flaw.rest_unread for flaw in flaws) or broken == rows:  # the last is refused whole
            continue
        # A row that parses and is not a record becomes an unknown_layout finding.
        named = {row.line for row in rows if row.value not in RECORDS}
        for row in broken:
            if last := re.search(r"ends on line (\d+)", row.error):
                named.update(range(row.line, int(last[1]) + 1))
        kept = [row.value for row in rows if not row.error]
        for record, (first, end) in zip(RECORDS, spans, strict=True):
            if end <= start or first >= start + removed:
                at = first if end <= start else first + len(added) - removed
                swallowed = json.dumps(record) in json.dumps(kept)
                assert swallowed or text.count("\n", 0, at) + 1 in named, text
                assert swallowed or table.by_line or not broken, text
        bad = {number for number, row in enumerate(rows) if row.error}
        table.write(out := io.BytesIO(), CleanSelection(bad_records=bad), CopyFormat())
        assert parses(out.getvalue().decode(table.encoding), table.by_line)


def test_no_clean_copy_when_the_rest_is_unread(folder, capsys):
    text, spans = laid_out("one line")
    (path := folder / "data.json").write_text(
        text[: spans[5][0] + 3] + '"' + text[spans[5][0] + 3 :]
    )
    clean = folder / "clean.json"
    # Record 5 is not in this shard.
    arguments = ["--workers", "1", "--shard", "0/2", "--write-clean", str(clean)]
    assert main(["check", str(path), *arguments]) == 1
    assert "the rest of the file cannot be read" in capsys.readouterr().out and not clean.exists()


def test_a_cut_gzip_file_is_not_read_to_its_end(tmp_path):
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(laid_out("lines")[0].encode())[:-9])
    assert list(TextFile(path).entries())[-1].rest_unread


def test_a_wrong_comma_fails_the_check_and_costs_no_record(folder, capsys):
    text = laid_out("a record a line")[0].replace("},\n", "}\n", 1).replace("\n]", ",\n]")
    (path := folder / "data.json").write_text(text)
    clean = folder / "clean.json"
    assert main(["check", str(path), "--workers", "1", "--write-clean", str(clean)]) == 1
    assert "a comma is missing" in capsys.readouterr().out
    assert json.loads(clean.read_text()) == RECORDS


@pytest.mark.slow
def test_a_killed_worker_and_a_machine_fault_blame_no_record(folder, server, jpeg):
    before = set(processes.child_pids())

    def kill(handler):
        (worker,) = set(processes.child_pids()) - before
        os.kill(worker, signal.SIGKILL)

    def starve(handler):
        (worker,) = set(processes.child_pids()) - before
        resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, 3))
        reply(body=jpeg())(handler)

    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    sources = [server.url("/a", kill, starve), "media/good.jpg"]
    (path := folder / "data.json").write_text(json.dumps([{"image": each} for each in sources]))
    with pytest.raises(safe.VisionError, match="no record is to blame.*Too many open files"):
        next(safe.check_dataset(path, workers=1))
    assert len(server.requests["/a"]) == 2


@pytest.mark.parametrize("flag", ["--report", "--write-clean"])
def test_a_full_disk_gets_a_message(folder, monkeypatch, capsys, flag):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    # The tag's fault is found without a worker.
    (path := folder / "data.jsonl").write_text('{"messages": [{"content": "<image>"}]}')
    monkeypatch.setattr(os, "fsync", full)
    assert main(["check", str(path), flag, str(folder / "out.jsonl")]) == 2
    assert "No space left on device" in capsys.readouterr().err and not list(folder.glob(".*"))

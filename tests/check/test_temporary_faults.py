"""A busy server never costs a record, and an input that changes never gives a wrong copy."""

import errno
import json
import os
import shutil

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._check import report
from qwen_vl_safe._check.batches import WORKERS
from qwen_vl_safe._check.settings import settings_for, trainer_for
from qwen_vl_safe._check.worker import examine
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._datasets.tasks import MediaTask
from tests.support.calls import ROOT
from tests.support.server import reply, reset

pytestmark = pytest.mark.usefixtures("shared_worker")

LIMITED = reply(429, Retry_After="3600")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def brief(findings):
    return [(each.record, each.severity) for each in findings]


def until_asked(server, path, then):
    """A rate limit that lasts until the first request for this other path."""
    return lambda handler: (then if server.requests[path] else LIMITED)(handler)


def test_a_temporary_fault_is_tried_again_at_the_end(folder, server, jpeg, capsys):
    good = reply(body=jpeg())
    busy = server.url("/busy", reply(503, Retry_After="3600"))
    records = [
        {"image": server.url("/recovers", until_asked(server, "/last", good))},
        {"image": server.url("/gone", until_asked(server, "/last", reply(404)))},
        {"image": server.url("/limited", LIMITED)},
        {"image": server.url("/reset", reset)},
        {"video_frames": ["media/good.jpg"] * 3 + [busy]},
        {"images": [busy, "media/absent.jpg"]},
        {"image": "media/page.jpg"},
        {"image": server.url("/last", good)},
    ]
    path, clean, log = write(folder / "data.jsonl", records), folder / "clean.jsonl", folder / "log"
    flags = ["--write-clean", clean, "--write-repaired", folder / "repaired", "--report", log]
    assert main(["check", str(path), "--workers", "1", *map(str, flags)]) == 1
    findings = [line for line in read(log) if line["event"] == "finding"]
    assert [(each["record"], each["severity"]) for each in findings] == [
        (5, "unchecked"), (5, "error"), (6, "error"),
        (1, "error"), (2, "unchecked"), (3, "unchecked"), (4, "unchecked"),
    ]  # fmt: skip
    assert read(clean) == [records[number] for number in (0, 2, 3, 4, 7)]
    assert not list((folder / "repaired").iterdir())
    assert main(["report", str(log)]) == 0
    assert capsys.readouterr().out.count("2 usable, 3 unusable, 3 unchecked.") == 2


def test_a_failed_read_leaves_a_record_unchecked(folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    settings = settings_for(None, "load", 14, trainer_for(None), None, None, None, {})
    monkeypatch.setattr(os, "pread", fail)
    (problem,) = examine(
        MediaTask("video", {"video": str(folder / "media/good.mp4")}), settings
    ).problems
    assert problem.severity == "unchecked" and os.strerror(errno.EIO) in problem.detail


def test_a_run_resumes_at_any_point_of_its_second_tries(folder, server, monkeypatch):
    monkeypatch.setattr(report, "_MARK_EVERY_S", 0)
    sources = [server.url("/limited", LIMITED), "media/absent.jpg"] * 5
    path, log = write(folder / "data.jsonl", [{"image": each} for each in sources]), folder / "log"
    whole = list(safe.check_dataset(path, workers=1, report=log))
    assert brief(whole) == [(n, "error") for n in range(1, 10, 2)] + [
        (n, "unchecked") for n in range(0, 10, 2)
    ]
    lines = read(log)
    for end in (number for number, line in enumerate(lines, 1) if line["event"] == "progress"):
        assert list(safe.check_dataset(path, workers=1, report=write(log, lines[:end]))) == whole
        assert read(log)[:end] == lines[:end]
        assert sum(line.get("records", 0) for line in read(log)) == 10


def test_a_stored_report_with_an_unchecked_record(capsys):
    assert main(["report", str(ROOT / "tests/stored/check-v2.jsonl")]) == 0
    assert "1 usable, 1 unusable, 1 unchecked" in capsys.readouterr().out


def delete_a_line(path):
    path.write_text(path.read_text().partition("\n")[2])


def swap_lines_and_keep_the_time(path):
    before = path.stat()
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("records", [2, 60])  # it changes after the last is read, or before
@pytest.mark.parametrize(
    ("change", "told"),
    [(delete_a_line, "bytes"), (swap_lines_and_keep_the_time, "modified"), (os.remove, "removed")],
)
def test_a_table_that_changes_gets_an_error_and_no_copy(folder, change, told, records):
    sources = ["media/absent.jpg"] + ["media/good.jpg"] * (records - 1)
    path = write(folder / "data.jsonl", [{"image": each} for each in sources])
    findings = safe.check_dataset(path, workers=1, write_clean=folder / "clean.jsonl")
    next(findings)
    change(path)
    with pytest.raises(safe.VisionError, match=f"data.jsonl changed during the check.*{told}"):
        list(findings)
    assert sorted(each.name for each in folder.iterdir() if each != path) == ["media"]


def test_a_folder_that_changes_gets_the_copy_of_what_was_checked(folder):
    (photos := folder / "photos").mkdir()
    for name, source in {"b": "page", "c": "good", "d": "cut", "e": "good"}.items():
        shutil.copy(folder / f"media/{source}.jpg", photos / f"{name}.jpg")
    outputs = {"write_clean": folder / "clean.jsonl", "write_repaired": folder / "repaired"}
    findings = safe.check_dataset(photos, workers=1, **outputs)
    next(findings)
    shutil.copy(folder / "media/page.jpg", photos / "a.jpg")
    list(findings)
    names = [os.path.basename(line["image"]) for line in read(folder / "clean.jsonl")]
    assert [name[:2] for name in names] == ["c.", "d-", "e."]


def test_a_folder_of_as_many_other_files_is_not_resumed(folder):
    log, photos = folder / "log", folder / "media"
    list(safe.check_dataset(photos, workers=1, depth="quick", report=log))
    write(log, read(log)[:-1])
    (photos / "page.jpg").rename(photos / "a.jpg")
    findings = list(safe.check_dataset(photos, workers=1, depth="quick", report=log))
    assert findings[0].record == 0 and findings[0].source.endswith("a.jpg")


def test_a_worker_that_cannot_import_says_why(folder, monkeypatch):
    # Its thread holds up an ordinary exit, as the teardown of a large library does.
    (folder / "broken_worker.py").write_text(
        "import threading\n"
        "threading.Timer(60, print).start()\n"
        "raise ImportError('libexample.so.1: cannot open shared object file')\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(WORKERS, "_module", "broken_worker")
    monkeypatch.setattr(WORKERS, "_idle", {})
    path = write(folder / "data.jsonl", [{"image": "media/good.jpg"}])
    with pytest.raises(safe.BackendUnavailableError, match="does not start.*libexample.so.1"):
        list(safe.check_dataset(path, workers=1))

"""What `run --ledger` records, and what `report` makes of it."""

import json
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._ledger.ledger import Ledger, LoadCount
from tests.frameworks import media
from tests.support.calls import command
from tests.support.server import reply

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    return tmp_path / "ledger"


@pytest.fixture
def paths(tmp_path, jpeg):
    (tmp_path / "good.jpg").write_bytes(jpeg())
    (tmp_path / "cut.jpg").write_bytes(jpeg()[:-2000])
    return {name: str(tmp_path / f"{name}.jpg") for name in ("good", "cut", "absent")}


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


class Images:
    def __init__(self, paths, on_a_thread=False):
        self.paths, self.on_a_thread = paths, on_a_thread

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        part = {"image": self.paths[index]}
        if not self.on_a_thread:
            return safe.fetch_image(part).size
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(safe.fetch_image, part).result().size


def write_lines(folder, *entries):
    usual = {"event": "skip", "record_id": None, "kind": "DecodeError", "source": "a", "cause": "b"}
    ledger = Ledger(folder)
    for number, entry in enumerate(entries):
        ledger.write(**{**usual, "record": number, **entry})


def test_workers_and_threads_are_counted(ledger, paths, report):
    dataset = Images([paths["good"]] * 9 + [paths["cut"]], on_a_thread=True)
    dataset[0]  # so that the workers are forked from a process that has a count
    list(DataLoader(dataset, num_workers=2, multiprocessing_context="fork"))
    with pytest.raises(safe.MediaNotFoundError):
        safe.fetch_image({"image": paths["absent"]})
    out = report(ledger, "--all")
    assert "Loaded 11 images and videos in 3 processes" in out and "5  rank 0, worker 1" in out
    assert "1 refusal, 0 skips and 1 repair" in out
    assert f"  {paths['absent']}: no such file [MediaNotFoundError]" in out


def test_a_killed_process_leaves_its_count(ledger, paths, report):
    if (child := os.fork()) == 0:
        try:
            for _ in range(12):
                safe.fetch_image({"image": paths["good"]})
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert "Loaded 12 images and videos in 1 process." in report(ledger)


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_skip_helper_on_the_same_folder_doubles_nothing(ledger, paths, on_a_thread, report):
    dataset = Images([paths["good"], paths["cut"], paths["absent"]], on_a_thread)
    guarded = safe.SafeDataset(dataset, ledger=ledger, group=lambda index: index == 1)
    for _ in range(3):
        guarded[1], guarded[2], dataset[1]
    out = report(ledger)
    assert "0 refusals, 1 skip and 1 repair" in out and "  1  MediaNotFoundError" in out
    assert out.count("cut.jpg") == out.count("absent.jpg") == 1
    assert f"record 2: {paths['absent']}" in out
    assert (f"record 1: {paths['cut']}" in out) != on_a_thread


def test_a_busy_server_is_not_blamed_on_its_record(tmp_path, paths, server, report):
    dataset = Images([server.url("/busy.jpg", reply(503)), paths["absent"], paths["good"]])
    list(safe.SafeDataset(dataset, ledger=tmp_path / "ledger"))
    to_mend, _, to_check = report(tmp_path / "ledger").partition("Records to check again")
    assert "absent.jpg" in to_mend and "busy.jpg" in to_check and "busy.jpg" not in to_mend


def test_records_are_counted_and_placed(tmp_path, report):
    frames = [{"event": "repair", "record": 4, "source": name} for name in ("0.jpg", "1.jpg")]
    in_a_stream = [{"dataset": "stream", "record": n, "source": "s.jpg"} for n in (7, 8)]
    same_index = [{"record": 3, "dataset": "evaluation"}, {"record": 3}, {"record": 3}]
    write_lines(tmp_path, *frames, *in_a_stream, *same_index, {"record": 3, "record_id": "x"})
    out = report(tmp_path)
    assert "3 skips and 1 repair" in out and "record 4: 1.jpg" in out
    assert (
        "record 7: s.jpg: b [DecodeError] in the stream of rank 0" in out and "record 8" not in out
    )
    assert (
        "record 3: a: b [DecodeError] in the evaluation set" in out and "record 3 (id x): a" in out
    )


def test_what_a_skip_helper_does_not_write_is_still_recorded(ledger, paths):
    class Forgiving(Images):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            except OSError:
                return None

    safe.SafeDataset(Forgiving([paths["absent"]]), ledger=ledger)[0]
    assert media.files_named(ledger, "refusal") == {"absent.jpg"}


def test_run_names_the_folder_in_full_and_says_when_nothing_came(tmp_path, report):
    code = "import os; print(os.environ['QWEN_VL_SAFE_LEDGER'])"
    relative = os.path.relpath(tmp_path / "ledger", Path(__file__).parents[2])
    done = command("run", "--ledger", relative, "--", sys.executable, "-c", code)
    assert os.path.isabs(done.stdout) and Path(done.stdout.strip()).samefile(tmp_path / "ledger")
    assert "Nothing was ever loaded" in report(tmp_path / "ledger")
    out = report(tmp_path)
    assert "holds no ledger" in out and "0 skips" not in out


def test_a_large_ledger_gives_a_short_report(tmp_path, report):
    causes = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(500)]
    repairs = [{"event": "repair", "cause": cause} for cause in causes]
    write_lines(tmp_path, *repairs, {"source": "worst.jpg", "cause": "long " * 1000})
    short = report(tmp_path)
    assert len(short.splitlines()) < 45 and len(short) < 3000
    assert "worst.jpg" in short and "and 481 more; --all lists them" in short
    assert report(tmp_path, "--all").count("  record ") == 501


@pytest.mark.parametrize("field", ["record_id", "kind", "source", "cause"])
def test_users_text_stays_text_and_secrets_stay_out(tmp_path, report, field):
    text = "\x1b[31mx\r\n9 skips\u2028\x9b 'https://me:hunter2@host.invalid/a?sig=hunter2'"
    write_lines(tmp_path, {field: text})
    out = report(tmp_path)
    assert "hunter2" not in out and "host.invalid/a" in out
    assert all(line.isprintable() and not line.startswith("9") for line in out.split("\n"))


def test_lines_with_missing_fields_are_left_out(tmp_path, report):
    write_lines(tmp_path, {}, {"record": [1]})
    (tmp_path / "b.jsonl").write_text(json.dumps({"format": "qwen-vl-safe-ledger", "version": 1}))
    out = report(tmp_path)
    assert "1 skip" in out and "2 unreadable lines" in out


@pytest.mark.parametrize("room", [0, 50, 300])
def test_a_full_disk_leaves_no_empty_files_or_torn_lines(tmp_path, caplog, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    count = LoadCount(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        write_lines(tmp_path, *[{}] * 5)
        for _ in range(5):
            count.add(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        count.close()
    fits = room == 300
    assert len(list(tmp_path.iterdir())) == len(media.ledger_lines(tmp_path)) == 2 * fits
    assert caplog.text.count("cannot write to the ledger") == 5 - fits
    assert caplog.text.count("cannot count") == 1 - fits


def test_stored_version_2(report):
    out = report(STORED / "ledger-v2.jsonl")
    assert "Loaded 3 images and videos in 1 process" in out
    assert "1 refusal, 0 skips and 1 repair" in out and "  cut.jpg: the JPEG is cut off" in out


def test_stored_version_3(report):
    out = report(STORED / "ledger-v3.jsonl")
    assert "1 refusal, 2 skips and 1 repair" in out
    assert "record 1: absent.jpg: no such file [MediaNotFoundError] in Photos[3]" in out
    assert "record 0 (id b): absent.jpg" in out and "in safe_map(load), the stream of rank 0" in out

import json
import os
import signal
from collections import Counter

import pytest
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from tests.support.calls import command, python


class Records:
    def __init__(self, count, bad=(), error=safe.DecodeError):
        self.count, self.bad, self.error = count, set(bad), error

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error(f"record {index} is broken")
        return index

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def entries(folder):
    return [json.loads(line) for file in folder.iterdir() for line in file.read_text().splitlines()]


def test_stand_ins_repeat_and_keep_their_group():
    def epoch(seed):
        return list(
            safe.SafeDataset(Records(300, range(0, 300, 31)), group=lambda i: i % 7, seed=seed)
        )

    first = epoch(0)
    assert first == epoch(0) != epoch(1) and len(first) == 300
    for index, sample in enumerate(first):
        assert (sample == index) == bool(index % 31) and sample % 31 and sample % 7 == index % 7


def test_workers_change_nothing_and_sign_their_entries(tmp_path):
    expected = list(safe.SafeDataset(Records(40, [3, 5])))
    dataset = safe.SafeDataset(Records(40, [3, 5]), ledger=tmp_path)
    assert [int(i) for batch in DataLoader(dataset, 4, num_workers=2) for i in batch] == expected
    assert {(e["record"], e["worker"], e["rank"], e["version"]) for e in entries(tmp_path)} == {
        (3, 0, 0, 3),
        (5, 1, 0, 3),
    }


@pytest.mark.parametrize(
    "error", [KeyError, AssertionError, safe.RequestError, safe.BackendUnavailableError]
)
def test_bugs_and_setup_errors_propagate(error):
    with pytest.raises(error):
        safe.SafeDataset(Records(5, [0], error), catch=(ValueError,))[0]
    with pytest.raises(error):
        list(safe.safe_map(Records(5, [0], error).__getitem__, range(5)))


def test_a_stray_failure_passes_and_a_lost_mount_stops():
    assert len(list(safe.SafeDataset(Records(1000, range(0, 1000, 30), OSError)))) == 1000
    assert len(list(safe.safe_map(Records(30, range(19)).__getitem__, range(30)))) == 30
    with pytest.raises(
        safe.TooManyFailuresError,
        match=r"20 of \d+.*\n  20 x FileNotFoundError: record N is broken",
    ):
        list(safe.SafeDataset(Records(1000, range(50, 1000), FileNotFoundError)))


def test_nothing_good_to_stand_in():
    with pytest.raises(safe.TooManyFailuresError, match="in its group"):
        safe.SafeDataset(Records(6, [0, 2, 4]), group=lambda index: index % 2)[0]
    with pytest.raises(safe.TooManyFailuresError, match="none to repeat"):
        list(safe.safe_map(Records(3, range(3)).__getitem__, range(3)))


def test_placeholders_count_as_failures(tmp_path):
    def load(record):
        return safe.fetch_video(record, options=safe.Options(on_unreadable="placeholder"))

    with pytest.raises(safe.TooManyFailuresError, match="20 x placeholder: EmptyVideoError"):
        list(safe.safe_map(load, [{"video": [], "id": "clip-7"}] * 30, ledger=tmp_path))
    assert Counter((e["event"], e["record_id"]) for e in entries(tmp_path)) == {
        ("repair", "clip-7"): 20
    }


@pytest.mark.parametrize(("keep_count", "expected"), [(True, [2, 2, 2, 3, 3]), (False, [2, 3])])
def test_keep_count_survives_a_collator_that_pops(keep_count, expected):
    records = Records(5, [0, 1, 4])
    samples = safe.safe_map(lambda i: {"x": records[i]}, iter(range(5)), keep_count=keep_count)
    assert [sample.pop("x") for sample in samples] == expected


def test_the_ledger_survives_a_kill(tmp_path):
    code = (
        "import os, sys, qwen_vl_safe as s\n"
        "def load(i):\n"
        "    os.kill(os.getpid(), 9) if i == 3 else s.fetch_image({'image': f'{i}.jpg'})\n"
        "list(s.safe_map(load, range(5), ledger=sys.argv[1]))"
    )
    assert (
        python("-c", code, tmp_path, env={**os.environ, "RANK": "5"}).returncode == -signal.SIGKILL
    )
    assert {entry["rank"] for entry in entries(tmp_path)} == {5}
    with next(tmp_path.iterdir()).open("a") as file:
        file.write('{"format": "qwen-vl-safe-ledger", "ver')
    report = command("report", tmp_path).stdout
    assert "3  MediaNotFoundError: no such file" in report and "record 2: 2.jpg" in report
    assert "1 unreadable line" in report

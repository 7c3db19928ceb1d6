"""The skip helpers in long runs, on threads, and among other people's errors and datasets."""

import errno
import io
import itertools
import json
import logging
import pickle
import random
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import requests
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._skipping.budget import Budget
from tests.skipping.loads import Loads
from tests.support.calls import command
from tests.support.libraries import torchcodec_works
from tests.support.server import reply

PLACEHOLDERS = safe.Options(on_unreadable="placeholder")


def by_dataset(load, count, **settings):
    return iter(safe.SafeDataset(Loads(count, load), **settings))


def by_map(load, count, **settings):
    return safe.safe_map(load, range(count), **settings)


either_helper = pytest.mark.parametrize("helper", [by_dataset, by_map])


def failing_if(is_bad):
    def load(index):
        if is_bad(index):
            raise FileNotFoundError(errno.ENOENT, "No such file", f"/data/{index}.jpg")
        return index

    return load


def entries(folder):
    return [json.loads(line) for file in folder.iterdir() for line in file.read_text().splitlines()]


@pytest.fixture
def quietly():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def records_until_stopped(share, worker, records):
    budget, chance = Budget(0.05), random.Random(worker)
    for _ in range(records):
        budget.count(failed := chance.random() < share)
        if failed and (budget.is_spent() or budget.take_alarm()):
            return budget.attempts
    return None


def test_the_budget_allows_for_chance():
    assert not any(records_until_stopped(0.04, worker, 5000) for worker in range(256))
    assert all(records_until_stopped(0.12, worker, 2000) for worker in range(1024))


@either_helper
def test_the_budget_through_the_helpers(helper, quietly):
    draws = np.random.default_rng(0).random(2000)
    assert len(list(helper(failing_if(lambda i: draws[i] < 0.04), 2000))) == 2000
    with pytest.raises(safe.TooManyFailuresError, match="above max_failure_rate"):
        list(helper(failing_if(lambda i: draws[i] < 0.12), 2000))


@either_helper
@pytest.mark.parametrize("needs_the_mount", [lambda i: True, lambda i: i % 3], ids=["all", "most"])
def test_a_mount_lost_after_a_long_run(helper, needs_the_mount, quietly):
    lost = threading.Event()
    samples = helper(failing_if(lambda i: lost.is_set() and needs_the_mount(i)), 30_000)
    assert len(list(itertools.islice(samples, 20_000))) == 20_000
    lost.set()
    with pytest.raises(safe.TooManyFailuresError, match="loaded earlier now fail"):
        list(itertools.islice(samples, 200))


@either_helper
def test_a_stretch_of_bad_records_goes_on_with_varied_stand_ins(helper, quietly):
    samples = list(helper(failing_if(range(8000, 8300).__contains__), 9000))
    assert len(samples) == 9000 and max(Counter(samples[8000:8300]).values()) <= 5


def test_a_dataset_may_start_with_a_stretch_that_its_budget_has_room_for(quietly):
    assert len(list(by_dataset(failing_if(lambda i: i < 300), 10_000))) == 10_000
    with pytest.raises(safe.TooManyFailuresError):
        list(by_dataset(failing_if(lambda i: i < 300), 2000))


def test_a_transform_may_use_up_its_records(quietly):
    def load(record):
        if not record.pop("file").read():
            raise safe.DecodeError("empty")

    records = ({"file": io.BytesIO(b"" if 3000 <= i < 3100 else b"x")} for i in range(3200))
    assert list(safe.safe_map(load, records)) == [None] * 3200


@dataclass(frozen=True, slots=True)
class Sample:
    pixels: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda s: s),
        (lambda x: {"a": [(x, "text")]}, lambda s: s["a"][0][0]),
        (lambda x: [x.numpy()], lambda s: s[0]),
        (Sample, lambda s: s.pixels),
    ],
)
def test_an_edit_in_place_is_applied_once(pack, unpack):
    load = failing_if({0, 3, 4, 5}.__contains__)
    for sample in safe.safe_map(lambda i: pack(torch.zeros(3) * load(i)), range(7)):
        pixels = unpack(sample)
        pixels += 1
        assert pixels.tolist() == [1, 1, 1]


def test_a_stand_in_shares_no_tensor_with_a_dataset_that_keeps_its_samples():
    kept, load = torch.zeros(3), failing_if({0}.__contains__)
    dataset = safe.SafeDataset(Loads(2, lambda index: (load(index), kept)))
    dataset[0][1].add_(1)
    assert dataset[1][1] is kept and not kept.any()


def test_a_decoder_in_a_sample_is_shared_and_not_copied(short_clips):
    if not torchcodec_works():
        pytest.skip("torchcodec does not load")
    from torchcodec.decoders import VideoDecoder

    load = failing_if({1}.__contains__)
    first, again = safe.safe_map(lambda i: {"video": VideoDecoder(short_clips[load(i)])}, [0, 1])
    assert again["video"] is first["video"] and again["video"][0].shape == (3, 180, 320)


def test_large_samples_are_copied_only_now_and_then():
    copies = Counter()

    class Counted(np.ndarray):
        def copy(self):
            copies["made"] += 1
            return self

    large = np.broadcast_to(np.uint8(0), (2**26,)).view(Counted)
    assert len(list(safe.safe_map(lambda _: large, range(100)))) == 100 and copies["made"] < 10


@pytest.mark.parametrize("at_once", [1, 4])
def test_repairs_on_other_threads_reach_the_ledger_and_the_budget(tmp_path, at_once):
    with ThreadPoolExecutor(4) as cameras, ThreadPoolExecutor(at_once) as workers:

        def load(index):
            part = {"image": str(tmp_path / "lost" / f"{index}.jpg")}
            return cameras.submit(safe.fetch_image, part, options=PLACEHOLDERS).result()

        dataset = safe.SafeDataset(Loads(100, load), ledger=tmp_path)
        with pytest.raises(safe.TooManyFailuresError, match="placeholder"):
            list(workers.map(dataset.__getitem__, range(100)))
    written = entries(tmp_path)
    assert len({entry["source"] for entry in written}) == len(written) >= 20
    assert {entry["record"] for entry in written} == {None}
    assert "placeholder" in command("report", tmp_path).stdout


def test_a_repair_outside_any_record_is_not_blamed_on_one(tmp_path):
    inside, done = threading.Event(), threading.Event()
    dataset = safe.SafeDataset(Loads(1, lambda _: (inside.set(), done.wait(60))), ledger=tmp_path)
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(dataset.__getitem__, 0)
        inside.wait(60)
        safe.fetch_image({"image": "absent.jpg"}, options=PLACEHOLDERS)
        done.set()
    assert entries(tmp_path) == []


@either_helper
@pytest.mark.parametrize("name", ["ENOSPC", "EMFILE", "ENOMEM", "EDQUOT", "EROFS"])
@pytest.mark.parametrize("wrap", [lambda fault: fault, AssertionError, requests.ConnectionError])
def test_a_machine_fault_is_no_skip(helper, name, wrap, tmp_path):
    error = wrap(OSError(getattr(errno, name), name))

    def load(_):
        raise error

    with pytest.raises(type(error)) as raised:
        next(helper(load, 5, ledger=tmp_path, catch=Exception))
    assert raised.value is error and entries(tmp_path) == []


def test_no_secret_is_kept_or_shown(server, tmp_path, caplog):
    signed = server.url("/a.jpg", reply(403)).replace("://", "://me:SECRET@") + "?sig=SECRET"
    retries = requests.adapters.Retry(total=0, status_forcelist=[403])

    def load(record):
        if record["way"] == 0:
            requests.get(signed, timeout=30).raise_for_status()
        if record["way"] == 1:  # urllib3 shows only the path and query
            with requests.Session() as session:
                session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
                session.get(signed, timeout=30)
        if record["way"] == 2:
            raise safe.DecodeError(f"cannot read '{signed}'")
        safe.fetch_image({"image": f'"{signed}"'})

    records = [{"id": signed, "way": (number + 1) % 4} for number in range(30)]
    with pytest.raises(safe.TooManyFailuresError) as raised:
        list(safe.safe_map(load, records, ledger=tmp_path))
    stored = "".join(file.read_text() for file in tmp_path.iterdir())
    for shown in (
        "".join(traceback.format_exception(raised.value)),
        "\n".join(each.getMessage() for each in caplog.records if each.name == "qwen_vl_safe"),
        stored,
        command("report", tmp_path).stdout,
    ):
        assert "SECRET" not in shown and "a.jpg" in shown
    assert len({entry["kind"] for entry in entries(tmp_path)}) == 4


def test_users_text_forges_and_colours_no_line(tmp_path, caplog):
    forged = "a\x1b[31m\nERROR forged"

    def load(_):
        raise FileNotFoundError(errno.ENOENT, forged, forged)

    with pytest.raises(safe.TooManyFailuresError) as raised:
        list(safe.safe_map(load, [{"id": forged}] * 30, ledger=tmp_path))
    stopped = "".join(traceback.format_exception(raised.value))
    for shown in (caplog.text, stopped, command("report", tmp_path).stdout):
        assert "\x1b" not in shown and "\nERROR" not in shown and "forged" in shown
    assert {entry["record_id"] for entry in entries(tmp_path)} == {forged}


@pytest.mark.parametrize(
    ("inner", "outer", "written"),
    [("a", "a", {"a": 1}), (None, "a", {"a": 1}), ("a", "b", {"a": 1, "b": 1})],
)
def test_nested_helpers_write_a_repair_once_in_each_ledger(tmp_path, jpeg, inner, outer, written):
    cut = Loads(1, lambda _: safe.fetch_image({"image": jpeg()[:-500]}))
    dataset = safe.SafeDataset(cut, ledger=inner and tmp_path / inner)
    list(safe.safe_map(dataset.__getitem__, [0], ledger=tmp_path / outer))
    assert {folder.name: len(entries(folder)) for folder in tmp_path.iterdir()} == written


def test_an_index_error_in_a_record_does_not_end_the_epoch_silently():
    with pytest.raises(IndexError):
        list(safe.SafeDataset(Loads(3, lambda index: [0][index])))


def decode(batch):
    if any(number % 25 == 7 for number in batch["n"]):
        raise safe.DecodeError("broken")
    return {**batch, "double": [2 * number for number in batch["n"]]}


def parity(index):
    return index % 2


@pytest.fixture
def table():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"n": list(range(100))}).with_transform(decode)


@pytest.mark.parametrize("group", [None, parity])
@pytest.mark.parametrize(
    "derive",
    [
        lambda rows: rows.shuffle(seed=1),
        lambda rows: rows.select(range(5, 60)),
        lambda rows: rows.train_test_split(0.2, seed=1)["train"],
        lambda rows: rows.shuffle(seed=2).shard(2, 0).with_transform(decode),
        lambda rows: rows.shuffle(seed=2).sort("n", reverse=True),
        lambda rows: rows.with_format(None).filter(lambda row: row["n"] % 3).with_transform(decode),
    ],
    ids=["shuffle", "select", "split", "chain", "sort", "filter"],
)
def test_derived_datasets_stay_protected(table, derive, group, tmp_path):
    derived = derive(safe.SafeDataset(table, ledger=tmp_path, group=group))
    numbers = list(derive(table).with_format(None)["n"])
    assert isinstance(derived, safe.SafeDataset) and derived.column_names == ["n"]
    for number, row in zip(numbers, pickle.loads(pickle.dumps(derived)), strict=True):
        assert row.keys() == {"n", "double"} and (row["n"] == number) == (number % 25 != 7)
        assert group is None or row["n"] % 2 == number % 2
    assert len(entries(tmp_path)) >= sum(number % 25 == 7 for number in numbers) > 0


def test_columns_and_slices(table):
    dataset = safe.SafeDataset(table)
    assert dataset[1:4] == table[1:4] and dataset[[3, -1]] == table[[3, -1]]
    assert dataset[6:9]["n"] == [6, dataset[7]["n"], 8] and dataset[:0] == {"n": []}
    assert dataset[np.int64(3)] == dataset[torch.tensor(3)] == table[3]
    assert list(dataset.with_format(None)["n"]) == list(range(100))
    assert torch.equal(dataset.with_format("torch")[:3]["n"], torch.arange(3))
    assert safe.SafeDataset(["a", "b", "c"])[::2] == ["a", "c"]


class Shelf(Loads):
    def kind(self, index):
        return self.count

    def half(self):
        return Shelf(self.count // 2, self.load)

    def itself(self):
        return self


def test_a_dataset_of_ones_own_that_derives_others(caplog):
    shelf = Shelf(10, abs)
    dataset = safe.SafeDataset(shelf, group=shelf.kind)
    assert dataset.itself() is dataset and pickle.loads(pickle.dumps(dataset.kind))(0) == 10
    assert isinstance(safe.SafeDataset(dataset).half().dataset, safe.SafeDataset)
    assert not caplog.text
    assert list(safe.SafeDataset(shelf, group=parity).half()) == [0, 1, 2, 3, 4]
    assert "group does not fit" in caplog.text
    with pytest.raises(safe.TooManyFailuresError, match="no other in its group"):
        safe.SafeDataset(Shelf(10, failing_if({1}.__contains__)), group=parity).half()[1]

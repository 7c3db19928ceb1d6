"""Datasets and streams, on one rank and on two, stopped and resumed at any step."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import qwen_vl_safe as safe
from tests.frameworks import media

accelerate = pytest.importorskip("accelerate")
stateful = pytest.importorskip("torchdata.stateful_dataloader")

pytestmark = pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
RED = (255, 0, 0)


def load(record):
    picture = safe.fetch_image({"image": record["image"]})
    return {"id": record["id"], "picture": picture}


def summary(samples):
    return [(each["id"], each["picture"].getpixel((0, 0))) for each in samples]


class Indexed:
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return load(self.records[index])


class Stream(IterableDataset):
    def __init__(self, records, load=load):
        self.records, self.load = records, load

    def __iter__(self):
        for record in self.records:
            yield self.load(record)


class Cursor(Stream):
    """It goes on from where it was, and can be saved."""

    position = 0

    def __iter__(self):
        while self.position < len(self.records):
            self.position += 1
            yield self.load(self.records[self.position - 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def loading_collator(records):
    return summary(map(load, records))


KINDS = {
    "dataset": lambda records: (Indexed(records), summary),
    "SafeDataset": lambda records: (safe.SafeDataset(Indexed(records)), summary),
    "collator": lambda records: (records, loading_collator),
    "stream": lambda records: (Stream(records), summary),
    "stream's collator": lambda records: (Stream(records, dict), loading_collator),
    "cursor": lambda records: (Cursor(records), summary),
}


def records_in(folder, count, bad):
    Image.new("RGB", (28, 28), RED).save(folder / "red.png")
    names = [f"gone{n}.png" if n in bad else "red.png" for n in range(count)]
    return [{"id": n, "image": str(folder / name)} for n, name in enumerate(names)]


def loader_of(kind, records, size, rank=0, ranks=1, workers=0):
    """torchdata's loader, around the dataset and the sampler that accelerate makes for a rank."""
    dataset, collate = KINDS[kind](records)
    shard = accelerate.data_loader.prepare_data_loader(
        DataLoader(dataset, size, collate_fn=collate, num_workers=workers),
        num_processes=ranks,
        process_index=rank,
        dispatch_batches=False,
        use_stateful_dataloader=True,
    )
    shard.base_dataloader._iterator = None  # accelerate has started one, for a first state
    shard.base_dataloader._initial_iter_for_state_dict = False
    return shard.base_dataloader


def resumed_after(steps, make):
    first = make()
    batches = [batch for _, batch in zip(range(steps), first, strict=False)]
    second = make()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    return batches + list(second)


@pytest.mark.slow
@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    kind=st.sampled_from(list(KINDS)),
    count=st.integers(12, 18),
    bad=st.sets(st.integers(0, 11), max_size=4),
    size=st.integers(1, 3),
    ranks=st.integers(1, 2),
    stop=st.integers(1, 2),
)
def test_every_good_record_arrives(ledger, monkeypatch, kind, count, bad, size, ranks, stop):
    accelerate.PartialState(cpu=True)
    count += 6  # so that each rank has a good record after any resume
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(folder / "ledger"))
        records = records_in(folder, count, bad)
        whole, resumed = [], []
        for rank in range(ranks):

            def make(rank=rank):
                return loader_of(kind, records, size, rank, ranks)

            resumed.append(resumed_after(stop, make))
            whole.append(list(make()))
        skips = media.ledger_lines(folder / "ledger", "skip")

    for run in (whole, resumed):
        samples = [sample for batches in run for batch in batches for sample in batch]
        assert {number for number, _ in samples} == set(range(count)) - bad
        assert {colour for _, colour in samples} == {RED}
        assert [list(map(len, each)) for each in run] == [list(map(len, whole[0]))] * ranks
    assert {Path(line["source"]).name for line in skips} == {f"gone{n}.png" for n in bad}
    if kind in ("dataset", "SafeDataset", "collator"):
        assert {line["record"] for line in skips} == bad
    else:
        assert {line["record_id"] for line in skips} == set(map(str, bad))
    # A stream that resumes from its cursor has forgotten its earlier samples. So a batch without a
    # good record gets others.
    if kind != "cursor" or len(bad) < size:
        assert resumed == whole


@pytest.mark.parametrize("kind", ["dataset", "stream", "cursor"])
def test_a_resume_in_a_worker_that_starts_with_a_bad_record(ledger, tmp_path, kind):
    def make():
        dataset, collate = KINDS[kind](records_in(tmp_path, 10, {1, 4}))
        return stateful.StatefulDataLoader(dataset, 2, collate_fn=collate, num_workers=1)

    batches = resumed_after(2, make)
    assert batches == list(make()) and len(batches) == 5
    assert {number for batch in batches for number, _ in batch} == {0, 2, 3, 5, 6, 7, 8, 9}


def test_each_bad_record_of_a_shared_stream_is_noted_by_one_rank(ledger, tmp_path):
    accelerate.PartialState(cpu=True)
    records = records_in(tmp_path, 12, {1, 2, 7})
    for rank in range(2):
        list(loader_of("stream", records, 2, rank, 2))
    lines = [json.loads(line) for file in ledger.glob("*.jsonl") for line in file.open()]
    assert sorted(line["record"] for line in lines if "record" in line) == [1, 2, 7]


def test_a_cursor_that_loads_ahead_is_not_started_again_in_silence(ledger, tmp_path):
    class Forgiving(Cursor):
        def __iter__(self):
            while self.position < len(self.records):
                loaded = []
                for record in self.records[self.position : self.position + 3]:
                    try:
                        loaded.append(load(record))
                    except OSError:
                        continue
                self.position += 3
                yield from loaded

    with pytest.raises(safe.MediaNotFoundError, match="safe_map"):
        list(DataLoader(Forgiving(records_in(tmp_path, 9, {1})), collate_fn=summary))

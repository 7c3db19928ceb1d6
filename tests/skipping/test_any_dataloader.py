"""`run --skip`: DataLoaders that someone else made, over datasets that someone else wrote."""

import contextlib
import functools
import importlib
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._frameworks.skipping import trainers
from qwen_vl_safe._frameworks.skipping.llamafactory import _Table
from qwen_vl_safe._frameworks.transformers.adapter import HOOKS
from tests.frameworks import media
from tests.support.calls import command, python

COUNT, DEAD, CUT = 12, (0, 1, 7), 5
GOOD = [number for number in range(COUNT) if number not in DEAD]


@pytest.fixture
def apply(monkeypatch):
    def apply_hooks(hooks, package):
        for hook in (hook for hook in hooks if hook.package == package):
            module = importlib.import_module(hook.module)
            class_name, _, name = hook.function.rpartition(".")
            owner = getattr(module, class_name)
            monkeypatch.setattr(owner, name, getattr(owner, name))  # to have it put back
            hook._apply(module)

    return apply_hooks


@pytest.fixture
def records(tmp_path, jpeg):
    for number in GOOD:
        (tmp_path / f"{number}.jpg").write_bytes(jpeg(number)[: -900 if number == CUT else None])
    (tmp_path / "1.jpg").write_text("<html>")
    return [{"id": f"r{n}", "n": n, "image": str(tmp_path / f"{n}.jpg")} for n in range(COUNT)]


def load(record):
    safe.fetch_image({"image": record["image"]})
    return record["n"]


def loading_collator(records):
    """It uses its records up, as LLaMA-Factory's does."""
    return [load({"image": record.pop("image"), "n": record["n"]}) for record in records]


class Loading:
    def __init__(self, records, load=load):
        self.records, self.load = records, load

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.load(self.records[index])


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples()


def loader_of(way, records, **settings):
    dataset, collate = {
        "dataset": (Loading(records), list),
        "collator": (Loading(records, dict), loading_collator),
        "stream": (Stream(lambda: map(load, records)), list),
        "stream's collator": (Stream(lambda: map(dict, records)), loading_collator),
    }[way]
    return DataLoader(dataset, collate_fn=collate, **settings)


every_way = pytest.mark.parametrize("way", ["dataset", "collator", "stream", "stream's collator"])


def flat(loader):
    return [number for batch in loader for number in batch]


def numbered(ledger, event):
    return {line["record"] for line in media.ledger_lines(ledger, event)} - {None}


@every_way
@pytest.mark.parametrize(("size", "workers"), [(1, 0), (2, 0), (5, 1)])
def test_bad_records_give_way_and_are_named(ledger, records, way, size, workers, capsys):
    loader = loader_of(way, records, batch_size=size, num_workers=workers)
    seen = flat(loader)
    assert [seen[number] for number in GOOD] == GOOD and set(seen) == set(GOOD)
    assert len(seen) == COUNT and flat(loader) == seen
    assert numbered(ledger, "skip") == set(DEAD) and numbered(ledger, "repair") == {CUT}
    assert main(["report", str(ledger)]) == 0
    assert "0 refusals, 3 skips and 1 repair" in capsys.readouterr().out
    assert {line["kind"] for line in media.ledger_lines(ledger, "repair")} == {"truncated"}


@pytest.mark.parametrize("way", ["dataset", "collator"])
def test_the_stand_ins_are_those_of_safe_dataset(ledger, records, way):
    assert flat(loader_of(way, records, batch_size=3)) == list(safe.SafeDataset(Loading(records)))


def test_a_good_batch_is_loaded_once_and_whole(ledger):
    calls = []
    list(DataLoader(range(6), 3, collate_fn=calls.append))
    assert calls == [[0, 1, 2], [3, 4, 5]]


def test_loaders_that_do_not_batch(ledger, records):
    assert set(DataLoader(Loading(records), None)) == set(GOOD)
    assert len(list(DataLoader(Stream(lambda: map(load, records)), None))) == COUNT

    class ByLists(Loading):
        def __getitem__(self, indices):
            return [load(records[index]) for index in indices]

    sampler = BatchSampler(range(COUNT), 4, False)
    assert set(flat(DataLoader(ByLists(records), None, sampler=sampler))) == set(GOOD)


def test_no_stand_in_comes_from_outside_a_samplers_subset(ledger, records):
    sampler = SubsetRandomSampler([0, 1, 7, 9])
    assert flat(loader_of("dataset", records, batch_size=2, sampler=sampler)) == [9] * 4


def test_a_collator_that_needs_pairs(ledger, records):
    def mix(numbers):
        first, second = numbers
        return [first, second]

    assert set(flat(DataLoader(Loading(records), 2, collate_fn=mix))) == set(GOOD)


@every_way
@pytest.mark.parametrize("size", [1, 3])
def test_a_bug_propagates(ledger, records, way, size):
    del records[2]["n"]
    with pytest.raises(KeyError):
        flat(loader_of(way, records, batch_size=size))
    assert 2 not in numbered(ledger, "skip")


@every_way
def test_the_budget_holds_and_can_be_raised(ledger, records, way, monkeypatch):
    mostly_dead = [records[2], *[records[0]] * 3] * 12
    with pytest.raises(safe.TooManyFailuresError, match="above max_failure_rate"):
        flat(loader_of(way, mostly_dead, batch_size=4))
    monkeypatch.setenv("QWEN_VL_SAFE_MAX_FAILURE_RATE", "0.9")
    assert flat(loader_of(way, mostly_dead, batch_size=4)) == [2] * 48


def test_a_lost_mount_stops_a_long_run(ledger):
    def collate(numbers):
        if lost:
            raise FileNotFoundError("the mount is gone")

    lost, batches = False, iter(DataLoader(range(9000), 8, collate_fn=collate))
    assert len(list(itertools.islice(batches, 1000))) == 1000
    lost = True
    with pytest.raises(safe.TooManyFailuresError, match="loaded earlier now fail"):
        next(batches)


@pytest.mark.parametrize("first", [0, 2])
def test_a_stream_that_loads_ahead_never_yields_a_placeholder(ledger, records, first):
    def buffered():
        buffer = []
        for record in records[first:]:
            buffer.append(load(record))
            if len(buffer) == 3:
                yield buffer.pop(0)

    seen = []
    with pytest.raises(safe.MediaNotFoundError, match="safe_map"):
        seen.extend(DataLoader(Stream(buffered), None))
    assert set(seen) <= set(GOOD)


def test_a_stream_that_starts_with_text(ledger, records):
    dataset = Stream(lambda: itertools.chain([-1, -2], map(load, records)))
    seen = list(DataLoader(dataset, None))
    assert seen[:2] == [-1, -2] and len(seen) == COUNT + 2 and set(seen) == {-1, -2, *GOOD}


def test_a_stream_that_loads_ahead_and_drops_its_own_bad_records(ledger, records):
    def forgiving():
        yield -1
        loaded = []
        for record in records:
            with contextlib.suppress(OSError):
                loaded.append(load(record))
        yield from loaded

    assert list(DataLoader(Stream(forgiving), None)) == [-1, *GOOD]


def test_a_stream_with_several_images_in_a_record(ledger, records):
    def pairs():
        for record in records:
            yield record["n"], [safe.fetch_image(each) for each in (records[2], record)]

    seen = [number for number, _ in DataLoader(Stream(pairs), None, collate_fn=tuple)]
    assert len(seen) == COUNT and set(seen) == set(GOOD)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_several_questions_on_each_image(ledger, records, workers):
    def questions():
        for record in records:
            image = safe.fetch_image(record)
            yield from ((record["n"], question, image) for question in "abc")
            yield record["n"], "text", None

    batches = DataLoader(Stream(questions), 5, collate_fn=list, num_workers=workers)
    seen = [(number, question) for number, question, _ in flat(batches)]
    expected = {*itertools.product(GOOD, "abc"), *itertools.product(range(COUNT), ["text"])}
    assert len(seen) == 4 * COUNT and set(seen) == expected


@pytest.mark.parametrize("form", ["image", "tensor", "patches"])
def test_a_stream_that_keeps_what_it_has_loaded(ledger, records, form):
    Image.new("RGB", (56, 56), (200, 30, 30)).save(records[2]["image"])  # flat, and yet good

    @functools.cache
    def sample(number):
        image = safe.fetch_image(records[number])
        pixels = torch.tensor(np.array(image)) / torch.tensor([1.0, 2.0, 3.0])
        patches = {"pixel_values": pixels.view(-1, 12), "image_grid_thw": torch.ones(1, 3)}
        return number, {"image": image, "tensor": pixels, "patches": patches}[form]

    loader = DataLoader(Stream(lambda: map(sample, [*range(COUNT)] * 2)), 4, collate_fn=list)
    for _ in range(2):
        seen = [number for number, _ in flat(loader)]
        assert len(seen) == 2 * COUNT and set(seen) == set(GOOD)
    assert numbered(ledger, "skip") == {*DEAD, *(COUNT + number for number in DEAD)}


def test_helpers_inside_still_do_the_skipping(ledger, records):
    for dataset in (
        safe.SafeDataset(Loading(records), ledger=ledger),
        Stream(lambda: safe.safe_map(load, records, ledger=ledger)),
    ):
        seen = flat(DataLoader(dataset, 4, collate_fn=list))
        assert len(seen) == COUNT and set(seen) == set(GOOD)
    assert numbered(ledger, "skip") == set(DEAD)


@pytest.mark.parametrize("streaming", [False, True])
def test_an_image_column(ledger, records, apply, streaming):
    datasets = pytest.importorskip("datasets")
    apply([hook for hook in HOOKS if hook.function == "Image.decode_example"], "datasets")
    table = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    rows = table.to_iterable_dataset().shuffle(seed=0, buffer_size=4) if streaming else table
    seen = [row["n"] for row in flat(DataLoader(rows, 3, collate_fn=list))]
    assert len(seen) == COUNT and set(seen) == set(GOOD)
    assert media.files_named(ledger, "skip") == {f"{number}.jpg" for number in DEAD}


def tokenise(columns):
    pairs = zip(columns["image"], columns["n"], strict=True)
    return {"n": [load({"image": image, "n": number}) for image, number in pairs]}


def test_a_cached_table_keeps_no_stand_in_for_a_mended_record(ledger, records, tmp_path, jpeg):
    datasets = pytest.importorskip("datasets")
    columns = {key: [record[key] for record in records] for key in ("image", "n")}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "table")

    def tokenised(is_first_process=True):
        table = _Table(datasets.load_from_disk(tmp_path / "table"), "table", is_first_process)
        return table.map(tokenise, batched=True, batch_size=5, remove_columns=[*columns]).to_dict()

    first = tokenised()
    assert first == {"n": list(safe.SafeDataset(Loading(records)))}
    for number in DEAD:
        (tmp_path / f"{number}.jpg").write_bytes(jpeg())
    assert tokenised(is_first_process=False) == first
    assert tokenised() == {"n": list(range(COUNT))}


PROGRAM = """
import sys
from torch.utils.data import DataLoader

def collate(numbers):
    if 0 in numbers:
        raise FileNotFoundError("0.jpg")
    return numbers

if __name__ == "__main__":
    if "install" in sys.argv:
        import qwen_vl_safe
        qwen_vl_safe.install(hosts="lerobot", skip=True)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "spawn" in sys.argv else {}
    print(*DataLoader(range(2), 2, collate_fn=collate, **workers))
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["flag", "install"])
def test_each_way_to_turn_it_on(tmp_path, way):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    root = str(Path(safe.__file__).parents[1])
    variables = {**os.environ, "PYTHONPATH": root, "QWEN_VL_SAFE_SKIP": "off"}
    if way == "install":
        done = python(script, "install", "spawn", env=variables)
    else:
        done = command("run", "--skip", "--", sys.executable, script, env=variables)
    assert done.stdout == "[1, 1]\n", done.stderr


@pytest.mark.parametrize(("word", "passed_on"), [("yes", "1"), ("0", "")])
def test_the_variable_does_what_the_flag_does(word, passed_on, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_SKIP", word)
    assert command("run", "sh", "-c", "echo $QWEN_VL_SAFE_SKIP").stdout.strip() == passed_on


def test_the_error_says_how_to_skip(monkeypatch):
    def message():
        with pytest.raises(safe.MediaNotFoundError) as raised:
            safe.fetch_image({"image": "absent.jpg"})
        return str(raised.value)

    assert "--skip" not in message()
    monkeypatch.setenv("QWEN_VL_SAFE_HOSTS", "transformers")
    assert message().startswith("absent.jpg: no such file") and "run --skip" in message()
    monkeypatch.setenv("QWEN_VL_SAFE_SKIP", "1")
    assert "only inside a DataLoader" in message()


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--skip", "--max-failure-rate", "5%"], "from 0 to 1"),
        (["--max-failure-rate", "0.5"], "needs --skip"),
    ],
)
def test_wrong_usage(flags, problem, capsys):
    assert main(["run", *flags, "--", "no-such-program"]) == 2
    assert problem in capsys.readouterr().err


def test_lerobot_train_says_that_its_validation_gives_only_a_loss(ledger, records, monkeypatch):
    def validate():
        with torch.no_grad():
            return flat(loader_of("dataset", records[2:], batch_size=2))

    monkeypatch.setenv("QWEN_VL_SAFE_SKIP", "1")
    assert len(trainers._train_lerobot(validate)) == COUNT - 2
    with pytest.raises(safe.MediaNotFoundError, match="--skip-always"):
        validate()

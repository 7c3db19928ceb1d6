"""What is counted towards the budget, and what the log and the ledger say."""

import contextlib
import gc
import itertools
import random
import weakref

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._frameworks.skipping import rollouts, trainers
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._skipping import evidence, iterables
from tests.frameworks import media
from tests.skipping.loads import Loads


@pytest.fixture(params=["SafeDataset", "--skip"])
def batches_of(request):
    def make(count, load, **settings):
        dataset = Loads(count, load)
        if request.param == "SafeDataset":
            dataset = safe.SafeDataset(dataset)
        return DataLoader(dataset, 8, collate_fn=list, **settings)

    if request.param == "--skip":
        request.getfixturevalue("ledger")
    return make


@pytest.fixture
def files(tmp_path, jpeg):
    whole = jpeg(size=(128, 128))
    (tmp_path / "good.jpg").write_bytes(whole)
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "nicked.jpg").write_bytes(whole[:-60])
    return lambda name: str(tmp_path / f"{name}.jpg")


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "qwen_vl_safe"]


@pytest.mark.parametrize("seed", range(5))
def test_a_record_counts_once_however_often_it_is_drawn(batches_of, seed):
    chance = random.Random(seed)
    order = chance.sample(range(300), 300)
    dead = {order[0], order[1], *chance.sample(order, 4)}

    def load(index):
        if index in dead:
            raise FileNotFoundError(f"{index}.jpg")

    groups = [index for index in order for _ in range(16)]
    assert len(list(batches_of(300, load, sampler=groups))) == 600


def test_a_repair_that_loses_much_is_a_failure(batches_of, files):
    def load(name):
        return lambda _: safe.fetch_image({"image": files(name)})

    assert len(list(batches_of(40, load("nicked")))) == 5
    with pytest.raises(safe.TooManyFailuresError, match="20 x truncated"):
        list(batches_of(40, load("cut")))


def test_one_cut_frame_is_a_small_part_of_its_clip(batches_of, files):
    frames = [files("cut"), *[files("good")] * 3]
    assert len(list(batches_of(24, lambda _: safe.fetch_video({"video": frames})))) == 3


@pytest.mark.parametrize("good_steps", [0, 200])
def test_a_lost_mount_that_held_all_the_media(batches_of, files, good_steps):
    def load(index):
        if index % 25 == 0:
            safe.fetch_image({"image": files(name)})

    name, batches = "good", iter(batches_of(50_000, load))
    assert len(list(itertools.islice(batches, good_steps))) == good_steps
    name = "gone"
    with pytest.raises(safe.TooManyFailuresError, match="seems to be lost"):
        list(itertools.islice(batches, 150))


def test_a_lost_mount_is_noticed_across_short_epochs(batches_of, files):
    def load(index):
        if index % 25 == 0:
            safe.fetch_image({"image": files(name)})

    name, loader = "good", batches_of(200, load)
    list(loader)
    name = "gone"
    with pytest.raises(safe.TooManyFailuresError, match="seems to be lost"):
        for _ in range(6):
            list(loader)


@pytest.mark.parametrize(
    ("count", "with_media", "dead", "reason"),
    [
        (750, 30, 30, "all 30 records with media failed"),
        (750, 30, 20, None),
        (72, 72, 24, "24 of 72 records failed"),
        (750, 750, 30, None),
    ],
)
def test_the_failures_of_all_workers_add_up(batches_of, files, count, with_media, dead, reason):
    chance = random.Random(0)
    chosen = chance.sample(range(count), with_media)
    names = dict.fromkeys(chosen, "good") | dict.fromkeys(chosen[:dead], "gone")

    def load(index):
        if index in names:
            safe.fetch_image({"image": files(names[index])})

    stops = pytest.raises(safe.TooManyFailuresError, match=reason)
    with stops if reason else contextlib.nullcontext():
        assert sum(map(len, batches_of(count, load, num_workers=2))) == count


@pytest.mark.parametrize(("order", "record_id"), [([0, 1, 2], "b"), ([1, 0, 2], None)])
def test_the_id_in_a_dataset_of_ones_own(ledger, files, order, record_id):
    dataset = Loads(3, lambda index: safe.fetch_image(dataset.rows[order[index]]))
    names = {"a": "good", "b": "gone", "c": "good"}
    dataset.rows = [{"id": key, "image": files(name)} for key, name in names.items()]
    list(safe.SafeDataset(dataset))
    list(DataLoader(dataset, 2, collate_fn=list))
    assert [line["record_id"] for line in media.ledger_lines(ledger, "skip")] == [record_id] * 2


def test_a_few_dead_files_among_few_with_media_are_no_lost_mount(batches_of, files):
    def load(index):
        if index % 10 == 0:
            safe.fetch_image({"image": files("good" if index % 30 else "gone")})

    assert len(list(batches_of(2400, load))) == 300


@pytest.mark.parametrize("way", ["SafeDataset", "--skip", "--skip, joined"])
def test_three_datasets_share_a_ledger(request, tmp_path, files, capsys, caplog, way):
    datasets = pytest.importorskip("datasets")

    def load(rows):
        return {"image": [safe.fetch_image({"image": each}) for each in rows["image"]]}

    images = [files("good"), files("gone"), files("good")]
    columns = [{"id": [f"{part}{n}" for n in range(3)], "image": images} for part in "abc"]
    tables = [datasets.Dataset.from_dict(each).with_transform(load) for each in columns]
    folder = tmp_path / "ledger"
    if way == "SafeDataset":
        tables = [safe.SafeDataset(table, ledger=folder) for table in tables]
    else:
        request.getfixturevalue("ledger")
    for table in [ConcatDataset(tables)] if "joined" in way else tables:
        for workers in (0, 1):
            list(DataLoader(table, 2, collate_fn=list, num_workers=workers))
    skips = media.ledger_lines(folder, "skip")
    assert [(line["record"], line["record_id"]) for line in skips] == [(1, f"{p}1") for p in "abc"]
    assert len({line["dataset"] for line in skips}) == 3
    assert not media.ledger_lines(folder, "refusal")
    for line, message in zip(skips, logged(caplog), strict=True):
        assert message.startswith("skipped record 1: MediaNotFoundError")
        assert message.endswith(f"(in {line['dataset']}, id {line['record_id']})")
    assert main(["report", str(folder)]) == 0
    report = capsys.readouterr().out
    assert "3 skips" in report and all(f"in {line['dataset']}\n" in report for line in skips)


def test_a_repair_is_told_once_and_with_its_record(ledger, files, caplog):
    records = [{"id": name, "image": files(name)} for name in ("good", "cut")]

    def collate(rows):
        return [safe.fetch_image(row) for row in rows for _ in range(3)]

    list(DataLoader(records, 8, sampler=[0] * 4 + [1] * 12, collate_fn=collate))
    (line,), (message,) = media.ledger_lines(ledger, "repair"), logged(caplog)
    assert (line["record"], line["record_id"]) == (1, "cut")
    assert message.endswith(f"(record 1 in {line['dataset']}, id cut)")


def test_a_repair_outside_any_loader_is_told_once_under_run(ledger, files, caplog, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_HOSTS", "transformers")
    for _ in range(24):
        safe.fetch_image({"image": files("cut")})
    assert len(logged(caplog)) == len(media.ledger_lines(ledger, "repair")) == 1


def test_a_stream_that_loads_ahead_blames_no_record_for_anothers_file(ledger, files):
    class Ahead(IterableDataset):
        def __iter__(self):
            yield from [safe.fetch_image({"image": files(name)}) for name in ("good", "nicked")]

    list(DataLoader(Ahead(), collate_fn=list))
    assert [line["record"] for line in media.ledger_lines(ledger, "repair")] == [None]


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def grpo_batches(files, prompts, is_dead):
    """TRL's order: two prompts, 8 copies of each, and all that twice."""
    pairs = zip(*[iter(prompts)] * 2, strict=True)
    numbers = (n for pair in pairs for n in pair * 2 for _ in range(8))
    rows = ({"id": n, "image": files("gone" if is_dead(n) else "good")} for n in numbers)
    return DataLoader(Rows(rows), 16, collate_fn=rollouts._LoadingCollator(list, safe.fetch_image))


def test_a_streamed_prompts_copies_count_as_one_record(ledger, files):
    batches = list(grpo_batches(files, range(8), lambda n: n < 3))
    assert len(batches) == 8
    assert {row["id"] for batch in batches for row in batch} == {3, 4, 5, 6, 7}


def test_good_copies_do_not_hide_a_bad_share_of_prompts(ledger, files):
    with pytest.raises(safe.TooManyFailuresError, match=r"20 of (58|59|60) records"):
        list(grpo_batches(files, range(200), lambda n: n % 3 == 0))


def test_an_endless_stream_of_one_dead_prompt_stops(ledger, files, monkeypatch):
    monkeypatch.setattr(iterables, "_SAMPLES_COMPARED", 8)
    with pytest.raises(safe.TooManyFailuresError):
        list(grpo_batches(files, itertools.repeat(0), lambda n: True))


def test_a_streams_record_that_is_tried_as_a_stand_in_counts_once(ledger, files):
    rows = [{"image": files("gone" if n < 7 else "good")} for n in range(16)]
    loader = DataLoader(Rows(rows), 8, collate_fn=lambda batch: list(map(safe.fetch_image, batch)))
    assert list(map(len, loader)) == [8, 8]


def test_a_refused_stand_in_is_no_skip(ledger, files, caplog):
    loader = DataLoader(Loads(2, lambda n: safe.fetch_image({"image": files(["good", "gone"][n])})))
    loader.collate_fn = list
    with evidence.stating("prediction"), pytest.raises(safe.MediaNotFoundError):
        list(loader)
    assert [line["record"] for line in media.ledger_lines(ledger, "refusal")] == [1]
    assert not media.ledger_lines(ledger, "skip") and not logged(caplog)


@pytest.mark.parametrize("in_a_loader", [False, True])
@pytest.mark.parametrize("error", [FileNotFoundError, safe.DecodeError])
def test_a_skipped_record_is_freed_at_once(ledger, error, in_a_loader):
    alive = weakref.WeakSet()

    def load(index):
        alive.add(half_loaded := torch.zeros(1))
        if index % 4 == 1:
            raise error(f"record {index}, of {len(half_loaded)} byte")

    dataset = Loads(12, load)
    gc.disable()
    try:
        for _ in (
            DataLoader(dataset, 2, collate_fn=list) if in_a_loader else safe.SafeDataset(dataset)
        ):
            assert not alive
    finally:
        gc.enable()


def test_the_fatal_error_keeps_the_word_that_is_needed():
    def load(_):
        raise safe.InvalidElementError("the template leaves out the role 'human'")

    with pytest.raises(safe.TooManyFailuresError, match="leaves out the role 'human'"):
        list(safe.safe_map(load, range(30)))


def test_report_lists_failures_first(tmp_path, files, capsys):
    names = ["nicked", "good", "gone"]
    list(safe.safe_map(lambda n: safe.fetch_image({"image": files(n)}), names, ledger=tmp_path))
    assert main(["report", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert "1 skip and 1 repair" in report and report.index("gone.jpg") < report.index("nicked.jpg")


def test_an_error_that_a_trainer_will_not_meet_again_is_reported(caplog):
    with nesting.loading_record():
        assert trainers._without_retries(lambda: "second try", lambda: {}["flaky"]) == "second try"
    assert "KeyError: 'flaky'" in caplog.text


def test_trl_may_look_at_a_bad_first_row_but_not_use_it(files):
    def rows(_):
        for name in ("gone", "good"):
            yield {"image": safe.fetch_image({"image": files(name)})}

    def start():
        assert "image" in next(trainers._rows(rows, None))
        with pytest.raises(safe.MediaNotFoundError, match=r"gone\.jpg"):
            list(trainers._rows(rows, None))

    trainers._start_trl(start)
    with pytest.raises(safe.MediaNotFoundError):
        next(trainers._rows(rows, None))

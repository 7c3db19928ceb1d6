"""``ChatDataset``: its files, its lengths and its packs."""

import gzip
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

import qwen_vl_safe as safe
from qwen_vl_safe._datasets.random_access import FileRows
from qwen_vl_safe._inputs.packing import pack
from qwen_vl_safe._loader.loader import Loader
from tests.inputs.real_templates import learned, shared_processor, tiny_qwen, transformers
from tests.support.calls import ROOT, forbid

SMALL = {"min_pixels": 32 * 32, "max_pixels": 128 * 128}


def record(number, image=None, video=None, words=0):
    question = "<image>" * bool(image) + "<video>" * bool(video) + "é" + "?" * words
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": str(number)}]
    return {"messages": turns, "images": [image] * bool(image), "videos": [video] * bool(video)}


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def open_dataset(records, **keywords):
    return safe.ChatDataset(records, shared_processor("3"), **(SMALL | keywords))


def number_of(sample):
    return int(learned(shared_processor("3"), sample).removesuffix("<|im_end|>"))


def length_of(item):
    return sum(each["input_ids"].numel() for each in (item if isinstance(item, list) else [item]))


def skips(folder):
    lines = (line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines())
    return {e["record"]: e["cause"] for e in map(json.loads, lines) if e["event"] == "skip"}


@pytest.fixture
def records(tmp_path, jpeg, short_clips):
    (tmp_path / "a.jpg").write_bytes(jpeg(1))
    (tmp_path / "b.jpg").write_bytes(jpeg(2, (64, 64)))
    chance, media = random.Random(0), [{}, {"image": "a.jpg"}, {"image": "b.jpg"}]
    media = [*media * 2, {"video": short_clips[1]}]
    return [record(n, **media[n % 7], words=chance.randrange(60)) for n in range(40)]


@pytest.mark.parametrize(
    "form", ["jsonl", "saved on Windows", "utf-16", "gzip", "array", "parquet"]
)
def test_every_file_gives_the_samples_of_its_records(form, records, tmp_path):
    records, path = records[:7], tmp_path / "data"
    lines = [json.dumps(each, ensure_ascii=False) for each in records]
    if form == "parquet":
        arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
        parquet.write_table(arrow.Table.from_pylist(records), path, row_group_size=3)
    else:
        forms = {
            "jsonl": "\n".join(lines).encode(),
            "saved on Windows": ("\r\n\r\n".join(lines) + "\r\n\x1a").encode("utf-8-sig"),
            "utf-16": "\n".join(lines).encode("utf-16"),
            "gzip": gzip.compress("\n".join(lines).encode()),
            "array": json.dumps(records, indent=1).encode(),
        }
        path.write_bytes(forms[form])
    dataset = pickle.loads(pickle.dumps(open_dataset(path)))
    assert list(map(number_of, dataset)) == list(range(7)) and number_of(dataset[-1]) == 6
    right = safe.prepare_inputs(
        shared_processor("3"), records[1], root=tmp_path, labels="assistant", **SMALL
    )
    assert all(torch.equal(dataset[1][key], value) for key, value in right.items())
    with pytest.raises(IndexError):
        dataset[7]


@pytest.mark.slow
def test_a_spawned_worker_shares_the_open_file(tmp_path):
    path = write(tmp_path / "data.jsonl", [{"n": n} for n in range(3)])
    rows = FileRows(path)
    path.unlink()
    loader = DataLoader(
        rows, None, collate_fn=tuple, num_workers=1, multiprocessing_context="spawn"
    )
    assert [row[0]["n"] for row in loader] == [0, 1, 2]


def test_bad_records_get_stand_ins_and_their_lengths(records, tmp_path, capsys, monkeypatch):
    records[3], records[5]["images"], records[8] = record(3, image="absent.jpg"), [], {"id": 8}
    path = write(tmp_path / "data.jsonl", records[:12])
    path.write_bytes(path.read_bytes() + b'{"messages": [\n{"messages": "\xff"}\n')
    dataset = open_dataset(path, ledger=tmp_path / "ledger")
    samples = list(dataset)
    causes = {3: "no such file", 5: "tags", 8: "keys", 12: "not valid JSON", 13: "UTF-8"}
    found = skips(tmp_path / "ledger")
    assert found.keys() == causes.keys() and all(causes[n] in found[n] for n in causes)
    assert [n for n, sample in enumerate(samples) if number_of(sample) != n] == list(causes)
    forbid(monkeypatch, Loader, "load")
    assert dataset.lengths == list(map(length_of, samples))
    assert "14/14" in capsys.readouterr().err


def test_what_cannot_be_a_dataset_is_refused_at_once(records, tmp_path):
    (cut := tmp_path / "cut.json").write_text(json.dumps(records)[:-200])
    for cause, (source, keywords) in {
        "cannot read": (tmp_path / "absent.jsonl", {}),
        "cannot be read": (cut, {}),
        "no records": ([], {}),
        "safe_map": (iter(records), {}),
        "pack_to": (records, {"pack_to": 0}),
        "fps": (records, {"fps": "fast"}),
    }.items():
        with pytest.raises(safe.RequestError, match=cause):
            open_dataset(source, **keywords)
    with pytest.raises(safe.TooManyFailuresError, match="no such file"):
        open_dataset([record(0, image="absent.jpg")] * 3, pack_to=100)
    with pytest.raises(safe.TooManyFailuresError, match="max_failure_rate"):
        list(open_dataset(records * 3, pack_to=500))  # without its root, the images are missing


def test_a_file_that_is_rewritten_is_not_blamed_on_its_records(records, tmp_path):
    dataset = open_dataset(write(tmp_path / "data.jsonl", records))
    write(tmp_path / "data.jsonl", records[:2])
    with pytest.raises(safe.RequestError, match="rewritten"):
        dataset[30]


@pytest.mark.parametrize("keywords", [{"max_tokens": 75}, {"truncation": True, "max_length": 70}])
def test_lengths_agree_with_a_limit(keywords, records, tmp_path):
    usable = [
        r for r in records if not r["videos"] and ("max_tokens" in keywords or not r["images"])
    ]
    dataset = open_dataset(usable, root=tmp_path, max_failure_rate=1, **keywords)
    assert dataset.lengths == list(map(length_of, dataset)) and 65 < max(dataset.lengths) <= 75


@pytest.mark.slow
def test_lengths_from_check(records, tmp_path, monkeypatch):
    records[4] = record(4, image="absent.jpg")
    path, lengths = write(tmp_path / "data.jsonl", records), tmp_path / "lengths.jsonl"
    shared_processor("3").save_pretrained(tmp_path / "processor")
    outputs = {"lengths": lengths, "write_clean": tmp_path / "clean.jsonl"}
    list(safe.check_dataset(path, workers=1, processor=tmp_path / "processor", **outputs, **SMALL))
    for source, keywords in [
        (path, {}),
        (records, {"root": tmp_path}),
        (tmp_path / "clean.jsonl", {"pack_to": 300}),
    ]:
        right = open_dataset(source, **keywords).lengths
        assert open_dataset(source, lengths=lengths, **keywords).lengths == right
    shrunk = open_dataset(path, lengths=lengths, max_tokens=90)
    assert max(shrunk.lengths) == 90 and max(map(length_of, shrunk)) <= 90
    for source, keywords in [(records[::-1], {}), (records[:-1], {}), (path, {"max_pixels": 4096})]:
        with pytest.raises(safe.RequestError, match="is for other data"):
            open_dataset(source, lengths=lengths, root=tmp_path, **keywords)


def test_lengths_of_the_first_release():
    stored, bad = ROOT / "tests/stored/lengths-v1.jsonl", record(1, image="absent.jpg")
    words = 149 - open_dataset([record(0)]).lengths[0]
    assert open_dataset([record(0, words=words), bad], lengths=stored).lengths == [149, 149]
    for other in ([record(0), bad], [record(0, words=words)] * 3):
        with pytest.raises(safe.RequestError, match="is for other data"):
            open_dataset(other, lengths=stored)


@pytest.mark.parametrize("pack_to", [None, 200])
def test_the_trainer_groups_by_length_without_decoding(pack_to, records, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    dataset = open_dataset(records[:14], root=tmp_path, pack_to=pack_to)
    grouping = {"train_sampling_strategy": "group_by_length"}
    if not hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        grouping = {"group_by_length": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **grouping)
    trainer = transformers.Trainer(tiny_qwen.make_model(shared_processor("3")), arguments)
    forbid(monkeypatch, Loader, "load")
    assert trainer._get_train_sampler(dataset).lengths == dataset.lengths
    assert trainer._get_train_sampler(ConcatDataset([dataset] * 2)).lengths == dataset.lengths * 2


@given(st.lists(st.integers(0, 50), min_size=1).filter(any), st.integers(50, 120))
def test_packing_places_every_record_once(lengths, capacity):
    packs = pack(np.array(lengths), capacity)
    members = [packs.members(number) for number in range(len(packs.starts) - 1)]
    assert sorted(n for each in members for n in each) == list(range(len(lengths)))
    totals = sorted(sum(lengths[n] for n in each) for each in members)
    assert 0 < totals[0] <= totals[-1] <= capacity
    assert sum(totals) > (len(totals) - 2) * capacity / 2


def test_packs_are_full_and_a_stand_in_never_overflows(records, tmp_path, jpeg):
    records[2], records[9] = record(2, image="late.jpg"), record(9, image="absent.jpg")
    records[11], records[12] = record(11, words=300), record(12, image="grows.jpg")
    for name in ("late.jpg", "grows.jpg"):
        (tmp_path / name).write_bytes(jpeg(size=(32, 32)))
    path = write(tmp_path / "data.jsonl", records)
    keywords = {"pack_to": 300, "ledger": tmp_path / "ledger", "max_failure_rate": 1}
    keywords["max_tokens"] = None
    dataset, twin = (open_dataset(path, **keywords) for _ in range(2))
    packs = list(dataset)
    numbers = [list(map(number_of, each)) for each in packs]
    assert numbers == [list(map(number_of, each)) for each in twin]
    assert sorted(sum(numbers, [])) == [n for n in range(40) if n not in (9, 11)]  # noqa: RUF017
    assert dataset.lengths == list(map(length_of, packs))
    assert 0.95 * 300 <= np.mean(sorted(dataset.lengths)[1:]) <= max(dataset.lengths) <= 300
    assert skips(tmp_path / "ledger").keys() == {9, 11}
    assert "max_tokens" in skips(tmp_path / "ledger")[11]

    (tmp_path / "late.jpg").unlink()
    (tmp_path / "grows.jpg").write_bytes(jpeg(size=(128, 128)))
    (tmp_path / "a.jpg").write_bytes(b"no longer a picture")
    collate = safe.Collator(shared_processor("3"))
    batches = [collate([each]) for each in dataset]
    assert all(0 < batch["attention_mask"].sum() <= 300 for batch in batches)
    assert sum(len(batch["input_ids"]) for batch in batches) >= 36
    assert skips(tmp_path / "ledger").keys() >= {1, 2}

"""``ChatDataset`` on shards and mixes: their roots, the shared count, and packs that last."""

import gzip
import json
import logging
import random
import shutil
import signal
import sys
import tarfile
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._datasets import json_files, random_access
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._inputs import agreement, counting
from qwen_vl_safe._inputs.packing import pack
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._records.reader import RowReader
from qwen_vl_safe._runtime import process_cache
from tests.inputs.real_templates import shared_processor, tiny_qwen, transformers
from tests.inputs.test_chat_dataset import SMALL, length_of, number_of, open_dataset, record, write
from tests.support.calls import ROOT, forbid, python
from tests.support.server import reply


def numbers(dataset):
    return [list(map(number_of, e)) if isinstance(e, list) else number_of(e) for e in dataset]


def write_parquet(path, records, **keywords):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(arrow.Table.from_pylist(records), path, **keywords)
    return path


@pytest.fixture
def folder(tmp_path, jpeg):
    """Three shards of two records each, whose image lies in the folder above them."""
    (tmp_path / "set/data").mkdir(parents=True)
    (tmp_path / "set/a.jpg").write_bytes(jpeg(1))
    (tmp_path / "set/dataset_info.json").write_text("{}")
    for shard, first in ((1, 0), (2, 2), (10, 4)):
        records = [record(n, "a.jpg") for n in (first, first + 1)]
        write(tmp_path / f"set/data/train-{shard}.jsonl", records)
    return tmp_path / "set"


def test_a_folder_a_pattern_and_a_list_give_the_shards_in_order(folder):
    listed = [folder / f"data/train-{shard}.jsonl" for shard in (1, 2, 10)]
    assert numbers(open_dataset(folder)) == list(range(6))
    for given in (str(folder / "data/train-*.jsonl"), str(folder / "**/*.jsonl"), listed):
        assert numbers(open_dataset(given, root=folder)) == list(range(6))


def test_a_folder_with_a_test_split_is_refused(folder):
    write(folder / "data/test-1.jsonl", [record(9)])
    with pytest.raises(safe.RequestError, match="several splits.*test-1"):
        open_dataset(folder)


def test_a_mix_has_roots_shares_and_budgets_of_its_own(folder, tmp_path, jpeg):
    pytest.importorskip("yaml")
    with zipfile.ZipFile(tmp_path / "charts.zip", "w") as archive:
        archive.writestr("a.jpg", jpeg(2, (256, 256)))
    write(tmp_path / "charts.jsonl", [record(10, "a.jpg"), record(11, "gone.jpg") | {"id": "x"}])
    (tmp_path / "mix.yaml").write_text(
        "datasets:\n"
        "  - {path: set, repeat: 0.5}\n"
        "  - {path: charts.jsonl, root: charts.zip, repeat: 2, name: charts, max_pixels: 4096}\n"
    )
    dataset = open_dataset(tmp_path / "mix.yaml", ledger=tmp_path / "ledger")
    taken = numbers(dataset)
    assert len(dataset) == 7 and len(set(taken[:3])) == 3 and taken[3::2] == [10, 10]
    assert dataset[3]["image_grid_thw"].tolist() == [[1, 4, 4]]
    assert taken == numbers(open_dataset(tmp_path / "mix.yaml"))
    others = (numbers(open_dataset(tmp_path / "mix.yaml", seed=seed))[:3] for seed in (1, 2))
    assert any(each != taken[:3] for each in others)
    (entry,) = map(json.loads, next((tmp_path / "ledger").iterdir()).read_text().splitlines())
    assert (entry["dataset"], entry["record"], entry["record_id"]) == ("charts", 1, "x")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"path": "set", "weight": 2}, "'weight' is not known"),
        ({"path": "set", "convert": "os:system"}, "'convert' is not known"),
        ({"path": "set", "repeat": "50%"}, "repeat is how often"),
        ({"path": "set", "fps": "fast"}, "fps must be"),
        ({"path": "other/*.parquet"}, "no file matches"),
        ({"path": "set", "root": "absent"}, "root must be"),
        ({"root": "set"}, "no path"),
    ],
)
def test_a_wrong_mix_is_refused(folder, tmp_path, entry, cause):
    (mix := tmp_path / "mix.json").write_text(json.dumps({"datasets": [entry]}))
    with pytest.raises(safe.RequestError, match=f"dataset 0.*{cause}"):
        open_dataset(mix)


def test_a_root_may_be_an_archive_or_a_url(folder, tmp_path, server):
    records = [record(0, "./in here/a.jpg")]
    right = open_dataset([record(0, "a.jpg")], root=folder)[0]["pixel_values"]
    for name, mode in (("plain.tar", "w"), ("packed.tar.gz", "w:gz")):
        with tarfile.open(tmp_path / name, mode) as archive:
            archive.add(folder / "a.jpg", "in here/a.jpg")
    url = server.url("/set/in%20here/a.jpg", reply(body=(folder / "a.jpg").read_bytes()))
    for root in (tmp_path / "plain.tar", url.removesuffix("in%20here/a.jpg")):
        assert torch.equal(open_dataset(records, root=root)[0]["pixel_values"], right)
    with pytest.raises(safe.RequestError, match="unpack it"):
        open_dataset(records, root=tmp_path / "packed.tar.gz")


def test_convert_adapts_a_layout_and_its_bugs_are_not_the_records(folder):
    def convert(row):
        return {"query": row.pop("ask"), "response": row["say"], "image": "a.jpg"}

    rows = [{"ask": "Which?", "say": 7}, {"ask": "Which?"}]
    dataset = open_dataset(rows, root=folder, convert=convert)
    assert number_of(dataset[0]) == number_of(dataset[0]) == 7
    with pytest.raises(KeyError, match="say"):
        dataset[1]


def test_parquet_is_copied_only_if_its_row_groups_are_large(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(random_access, "_LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(random_access, "_MOST_GROUP_ROWS", 4)
    records, order = [record(n) for n in range(9)], [7, 0, 8, 3]
    small = open_dataset(write_parquet(tmp_path / "small.parquet", records, row_group_size=4))
    assert [number_of(small[n]) for n in order] == order and not cache.exists()
    with caplog.at_level(logging.WARNING):
        path = write_parquet(tmp_path / "large.parquet", records)
        for _ in range(2):
            assert [number_of(open_dataset(path)[n]) for n in order] == order
    assert caplog.text.count("once for this machine") == 1
    assert numbers(open_dataset(write_parquet(path, records[:2] * 3))) == [0, 1] * 3
    assert len(list(cache.glob("*/*-*"))) == 1
    process_cache.clear()  # a row group that is still in memory is still right
    write_parquet(tmp_path / "small.parquet", records[::-1], row_group_size=4)
    with pytest.raises(safe.RequestError, match="rewritten"):
        small[5]


def test_a_line_that_is_rewritten_in_place_is_noticed(tmp_path):
    dataset = open_dataset(path := write(tmp_path / "data.jsonl", [record(1), record(2)]))
    write(path, [record(1), record(3), record(4)])
    assert number_of(dataset[0]) == 1
    with pytest.raises(safe.RequestError, match="rewritten"):
        dataset[1]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_read_in_pieces_is_the_array(tmp_path, monkeypatch, indent):
    records = [record(n, words=n) for n in range(30)]
    for end in (None, -1, -40):
        (path := tmp_path / "data.json").write_text(json.dumps(records, indent=indent)[:end])
        monkeypatch.setattr(json_files, "_PIECE", 64)
        assert list(open_table(path).entries()) == list(json_files._read_document(path.read_text()))


@pytest.fixture
def varied(tmp_path, jpeg):
    """Sixty records of many lengths, of which number 7 lacks its image."""
    chance = random.Random(0)
    (tmp_path / "a.jpg").write_bytes(jpeg(1))
    records = [record(n, "a.jpg" * (n % 2), words=chance.randrange(90)) for n in range(60)]
    records[7] = record(7, "late.jpg")
    return write(tmp_path / "data.jsonl", records)


def test_tokens_are_counted_once_and_again_where_a_file_changed(varied, jpeg, monkeypatch):
    monkeypatch.setattr(counting, "_WORTH_FORKING_S", 0)
    first = open_dataset(varied).lengths
    assert first == list(map(length_of, open_dataset(varied)))
    monkeypatch.setattr(counting, "_WORTH_FORKING_S", 99)
    measured, measure = [], Loader.measure
    monkeypatch.setattr(Loader, "measure", lambda *a, **k: measured.append(1) or measure(*a, **k))
    assert open_dataset(varied).lengths == first and not measured
    varied.with_name("late.jpg").write_bytes(jpeg(size=(32, 32)))
    mended = open_dataset(varied)
    assert mended.lengths == list(map(length_of, mended)) and len(measured) == 1
    assert open_dataset(varied, max_pixels=64 * 64).lengths != mended.lengths


def test_a_resumed_run_has_its_packs_and_a_new_run_has_the_mended_record(varied, tmp_path, jpeg):
    def packs(run, **keywords):
        keywords = {"pack_to": 400, "ledger": tmp_path / run, **keywords}
        return [[n for n in each if n != 7] for each in numbers(open_dataset(varied, **keywords))]

    before = packs("first")
    varied.with_name("late.jpg").write_bytes(jpeg())
    assert packs("first") == before
    new = numbers(open_dataset(varied, pack_to=400, ledger=tmp_path / "second"))
    assert sorted(n for each in new for n in each) == list(range(60))
    with pytest.raises(safe.RequestError, match="remembers packs"):
        packs("first", pack_to=500)
    varied.write_text(varied.read_text().replace("???", "?"))
    with pytest.raises(safe.RequestError, match="remembers packs"):
        packs("first")


@pytest.mark.parametrize("is_file", [True, False])
def test_a_resumed_run_stops_if_its_mix_has_lost_a_dataset(varied, tmp_path, monkeypatch, is_file):
    def start(*names):
        monkeypatch.setattr(agreement, "_unnamed_datasets", Counter())  # as in a new process
        mix = {"datasets": [{"path": str(varied), "name": name} for name in names]}
        (tmp_path / "mix.json").write_text(json.dumps(mix))
        given = tmp_path / "mix.json" if is_file else mix
        open_dataset(given, pack_to=400, ledger=tmp_path / "run")
        validation = {"datasets": [{"path": str(varied), "name": "a", "repeat": 0.5}]}
        open_dataset(validation, pack_to=400, ledger=tmp_path / "run")

    start("a", "b")
    start("a", "b")
    with pytest.raises(safe.RequestError, match="remembers packs"):
        start("b")


def test_packs_that_a_release_remembered():
    arrays = agreement._read(ROOT / "tests/stored/packs-v1.json")
    assert {key: value.tolist() for key, value in arrays.items()} == {
        "lengths": [70000, 0, 5], "records": [2, 0, 1], "starts": [0, 1, 3],
    }  # fmt: skip


RANK = """
import sys, torch.distributed as dist
from tests.inputs.test_whole_datasets import open_dataset
rank, folder = int(sys.argv[1]), sys.argv[2]
dataset = open_dataset(f"{folder}/{rank}/data.jsonl", pack_to=400, ledger=f"{folder}/{rank}/ledger")
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
print(len(dataset), dataset.lengths)
dist.barrier()
"""


@pytest.mark.slow
def test_ranks_have_the_same_packs_though_one_node_lacks_a_file(varied, tmp_path, monkeypatch):
    for rank in "01":
        (tmp_path / rank).mkdir()
        for name in ("data.jsonl", "a.jpg"):
            shutil.copy(tmp_path / name, tmp_path / rank)
    shutil.copy(tmp_path / "a.jpg", tmp_path / "0/late.jpg")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: python("-c", RANK, rank, tmp_path), "01")
    assert first.stdout.splitlines()[-1] == second.stdout.splitlines()[-1], first.stderr
    kept = [path.read_bytes().partition(b"arrays")[2] for path in tmp_path.glob("*/ledger/packs*")]
    assert kept[0] == kept[1]


def members_of(packs):
    return [packs.members(number) for number in range(len(packs.starts) - 1)]


@pytest.mark.parametrize("longest", [1200, 2500, 4096])
def test_packs_are_full_and_each_is_like_the_whole(longest):
    chance = np.random.default_rng(0)
    lengths = np.concatenate([chance.integers(60, 200, 3000), chance.integers(600, longest, 1500)])
    packs = members_of(pack(lengths, 4096))
    assert lengths.sum() >= 0.95 * 4096 * len(packs)
    among_their_like = sum(len(each) for each in packs if max(each) < 3000)
    assert among_their_like < 0.05 * 3000


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_repeated_record_shares_no_pack_with_itself(is_padded):
    rows = np.tile(np.arange(40), 3)
    lengths = np.random.default_rng(0).integers(10, 60, 40)[rows]
    packs = members_of(pack(lengths, 400, rows=rows, is_padded=is_padded))
    assert sorted(n for each in packs for n in each) == list(range(120))
    assert all(max(Counter(rows[each]).values()) == 1 for each in packs)


def test_pack_to_shrinks_long_records_unless_told_not_to(folder):
    records = [record(0, "a.jpg"), record(1)]
    whole = length_of(open_dataset(records, root=folder)[0])
    keywords = {"root": folder, "pack_to": whole - 4, "max_failure_rate": 1}
    assert sorted(numbers(open_dataset(records, **keywords))) == [[0], [1]]
    assert numbers(open_dataset(records, max_tokens=None, **keywords)) == [[1]]


def test_a_pack_that_must_be_padded_stays_within_pack_to(varied):
    processor = shared_processor("3.5")
    dataset = safe.ChatDataset(varied, processor, pack_to=400, **SMALL)
    batches = [safe.Collator(processor)([each])["attention_mask"] for each in dataset]
    assert max(each.numel() for each in batches) <= 400
    assert sum(map(len, batches)) == 59 and sum(each.sum() for each in batches) > 280 * len(batches)


def test_prompts_are_padded_on_the_left_and_matched_to_their_answers(folder):
    processor = shared_processor("3")
    boxed = record(1, "a.jpg") | {"objects": {"bbox": [[0, 0, 0.5, 1]], "bbox_type": "norm1"}}
    boxed["messages"][1]["content"] = "<bbox>"
    rows = [record(0, words=30) | {"id": "q"}, boxed, {"problem": "1 + 1?", "solution": "2"}]
    dataset = open_dataset(write(folder / "test.jsonl", rows), add_generation_prompt=True)
    together = safe.prepare_inputs(processor, rows, root=folder, add_generation_prompt=True)
    for batch in (safe.Collator(processor)(list(dataset)), together):
        assert "labels" not in batch and batch["attention_mask"][:, -1].all()
        assert all(t.endswith("assistant\n") for t in processor.batch_decode(batch["input_ids"]))
    references = [dataset.reference(number) for number in range(3)]
    assert [(each["record"], each["id"], each["answer"]) for each in references] == [
        (0, "q", "0"), (1, None, "<|box_start|>(0,0),(500,1000)<|box_end|>"), (2, None, "2"),
    ]  # fmt: skip
    assert references[2]["row"] == rows[2]


def test_lengths_from_check_are_not_counted_again_for_max_tokens(varied, tmp_path, monkeypatch):
    shared_processor("3").save_pretrained(tmp_path / "model")
    lengths = tmp_path / "lengths.jsonl"
    list(safe.check_dataset(varied, processor=tmp_path / "model", lengths=lengths, **SMALL))
    first = open_dataset(varied, lengths=lengths, pack_to=120)
    forbid(monkeypatch, Loader, "handler_for")
    assert open_dataset(varied, lengths=lengths, pack_to=120).lengths == first.lengths


def test_lengths_are_refused_if_a_small_dataset_has_another_budget(tmp_path, jpeg):
    def mix(pixels):
        datasets = ["text.jsonl", {"path": "photo.jsonl", "max_pixels": pixels}]
        (tmp_path / "mix.json").write_text(json.dumps({"datasets": datasets}))
        return tmp_path / "mix.json"

    texts = [{"query": "?" * (n + 1), "response": "!"} for n in range(60)]
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, texts)))
    (tmp_path / "photo.jsonl").write_text(json.dumps({**texts[9], "images": ["a.jpg"]}))
    (tmp_path / "a.jpg").write_bytes(jpeg(1, (400, 400)))
    processor, lengths = shared_processor("3"), tmp_path / "lengths.jsonl"
    processor.save_pretrained(tmp_path / "model")
    list(safe.check_dataset(mix(10_000), processor=tmp_path / "model", lengths=lengths))
    assert len(safe.ChatDataset(mix(10_000), processor, lengths=lengths)) == 61
    with pytest.raises(safe.RequestError, match=r"lengths\.jsonl"):
        safe.ChatDataset(mix(160_000), processor, lengths=lengths)


def test_a_folder_that_holds_a_mix_is_not_read_as_shards(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"query": "Hi", "response": "Ho"}')
    (tmp_path / "mine.yaml").write_text("datasets: [{path: a.jsonl, repeat: 2}]")
    with pytest.raises(safe.RequestError, match=r"holds the mix mine\.yaml"):
        open_dataset(tmp_path)


def test_the_trainers_label_smoothing_gets_shifted_labels(folder, tmp_path):
    pytest.importorskip("accelerate")
    processor, dataset = shared_processor("3"), open_dataset(folder)
    model = tiny_qwen.make_model(processor)
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], label_smoothing_factor=1e-9
    )
    trainer = transformers.Trainer(model, arguments, safe.Collator(processor), dataset)
    batch = next(iter(trainer.get_train_dataloader()))
    right = model(**batch).loss.item()
    assert trainer.compute_loss(model, batch).item() == pytest.approx(right)
    arguments._n_gpu = 2
    with pytest.raises(safe.RequestError, match="torchrun"):
        trainer.get_train_dataloader()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("mix.yaml", "datasets:\n  - path: other\n    path: set\n", "'path' is given 2 times"),
        ("mix.yaml", "datasets: [other]\ndatasets: [set]\n", "'datasets' is given 2 times"),
        ("mix.yaml", "datasets: [{path: set, repeat: 1,5}]", "has a comma"),
        ("mix.yaml", "datasets: [{path: set, max_pixels: 200,704}]", "has a comma"),
        ("mix.yaml", "datasets: [{path: set, repeat:2}]", "'repeat:2' is not known"),
        ("mix.json", '{"datasets": [{"path": "other", "path": "set"}]}', "given 2 times"),
        ("mix.json", '// mine\n{"datasets": [{"path": "set"}]}', "cannot read .* line 1"),
    ],
)
def test_a_slip_in_a_mix_is_refused(folder, name, text, cause):
    pytest.importorskip("yaml")
    (mix := folder.with_name(name)).write_text(text)
    with pytest.raises(safe.RequestError, match=cause):
        open_dataset(mix)


@pytest.mark.parametrize("other", ["test.jsonl", "testmini.jsonl", "val/train-0.jsonl"])
def test_a_test_split_beside_files_that_name_no_split_is_refused(tmp_path, other):
    (tmp_path / "val").mkdir()
    write(tmp_path / "charts.jsonl", [record(0)])
    write(tmp_path / other, [record(1)])
    with pytest.raises(safe.RequestError, match="several splits"):
        open_dataset(tmp_path)


def test_a_shard_beside_its_own_gzip_is_refused(folder):
    shard = folder / "data/train-1.jsonl"
    shard.with_suffix(".jsonl.gz").write_bytes(gzip.compress(shard.read_bytes()))
    for given in (folder, folder / "data/train-*"):
        with pytest.raises(safe.RequestError, match="taken twice"):
            open_dataset(given)


def test_linked_folders_of_shards_are_read_once_and_a_broken_link_is_refused(folder, tmp_path):
    (tmp_path / "more").mkdir()
    write(tmp_path / "more/train-0.jsonl", [record(6)])
    for name, target in (("more", tmp_path / "more"), ("again", "data"), ("up", tmp_path)):
        (folder / name).symlink_to(target)
    assert numbers(open_dataset(folder)) == list(range(7))
    (folder / "data/train-3.jsonl").symlink_to("gone")
    for given in (folder, folder / "data/*.jsonl"):
        with pytest.raises(safe.RequestError, match="cannot read .*train-3"):
            open_dataset(given)


def test_a_pattern_below_a_folder_with_brackets_in_its_name(folder):
    folder = folder.rename(folder.with_name("set [v2]"))
    assert numbers(open_dataset(folder / "data/*.jsonl", root=folder)) == list(range(6))


def test_a_folder_that_lacks_some_of_its_shards_says_so(tmp_path, caplog):
    write(tmp_path / "train-00001-of-00003.jsonl", [record(0)])
    open_dataset(tmp_path)
    assert "has only 1 of its 3 shards" in caplog.text


def test_the_root_is_found_without_reading_all_the_text(folder, monkeypatch):
    rows = [record(n) for n in range(5001)] + [record(9, "a.jpg")]
    reads, read = [], RowReader.read
    monkeypatch.setattr(RowReader, "read", lambda *a: reads.append(1) or read(*a))
    monkeypatch.chdir(folder)
    assert "pixel_values" in open_dataset(write(folder / "data/text.jsonl", rows))[-1]
    assert len(reads) < 1100


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_a_folder_of_frames_in_an_archive_is_the_folder(tmp_path, jpeg, form):
    for name in ("clip/10.jpg", "clip/9.jpg", "clip/._9.jpg", "clip/small/1.jpg", "clip2/1.jpg"):
        (frame := tmp_path / "frames" / name).parent.mkdir(parents=True, exist_ok=True)
        frame.write_bytes(jpeg(len(name)))
    archive = shutil.make_archive(tmp_path / "all", form, tmp_path / "frames")  # a tar's have ./
    rows = [{"query": "Which?", "response": "0", "video": name} for name in ("clip", "clip/")]
    right = open_dataset(rows, root=tmp_path / "frames")
    dataset = open_dataset(rows, root=archive)
    assert dataset.lengths == right.lengths
    assert all(
        torch.equal(e["pixel_values_videos"], right[0]["pixel_values_videos"]) for e in dataset
    )


def test_a_folder_of_frames_in_an_archive_that_is_cut_is_refused(tmp_path, jpeg):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    with tarfile.open(path := tmp_path / "all.tar", "w") as archive:
        for number in range(6):
            archive.add(tmp_path / "a.jpg", f"clip/{number}.jpg")
        cut = archive.offset // 2
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(safe.MediaError, match="cannot be read to its end"):
        safe.fetch_video({"video": f"tar://clip::{path}"})


KILLED = """
import os, signal, sys, time
import numpy as np
from qwen_vl_safe._inputs import counting
from qwen_vl_safe._runtime.shared_files import SharedFile

def read(row):
    if os.getpid() != first:
        os.kill(first, signal.SIGKILL)
    return []

first, counting._WORTH_FORKING_S, counting.usable_cores = os.getpid(), 0, lambda: 2
counter = counting.Counter(read, lambda records: iter([1]), lambda error: False)
counting.count_rows(counter, np.arange(2), SharedFile("subject", 1))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counting forks only there")
def test_a_run_that_is_killed_while_it_counts_leaves_no_worker():
    # Its output ends only when the workers, which have inherited it, are gone.
    assert python("-c", KILLED, timeout=120).returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    "content", ["", "<html>403</html>", "version https://git-lfs.github.com/spec/v1\nsize 5\n"]
)
def test_a_shard_that_was_not_downloaded_is_refused(tmp_path, content):
    write_parquet(tmp_path / "train-0.parquet", [record(0)])
    (tmp_path / "train-1.parquet").write_text(content)
    with pytest.raises(safe.RequestError, match="train-1.parquet is (not a Parquet|only a Git)"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("video", ["clip", ["clip/0.jpg", "clip/1.jpg"]])
def test_frames_that_are_written_anew_are_counted_anew(tmp_path, jpeg, video):
    rows = [{"query": "Which?", "response": "0", "video": video}, record(1)]
    (tmp_path / "clip").mkdir()
    small, large = jpeg(size=(64, 64)), jpeg(size=(64, 256))
    for frames in ((b"", b""), (b"", small), (large, large), (small, small)):
        for number, data in enumerate(frames):
            path = tmp_path / f"clip/{number}.jpg"
            if not path.exists() or path.read_bytes() != data:
                path.write_bytes(data)
        dataset = open_dataset(rows, root=tmp_path, max_failure_rate=1)
        assert dataset.lengths == list(map(length_of, dataset))


def test_a_row_group_that_swells_in_memory_is_read_once(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", [{"image": bytes(100_000)}] * 900)
    rows = random_access.FileRows(path)
    first = rows[0]
    forbid(monkeypatch, random_access.ParquetFile, "row_group")
    assert rows[899] == first

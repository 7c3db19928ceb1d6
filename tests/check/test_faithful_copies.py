"""What a check writes and says holds for the dataset that is trained on afterwards."""

import json
from pathlib import Path

import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._datasets.corpus import corpus_of
from qwen_vl_safe._datasets.sources import sources_of
from tests.check.test_mixes import asking, check, found, write

pytestmark = pytest.mark.usefixtures("shared_worker")


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (56, 56), "red").save(name)


def test_a_dataset_with_nothing_left_is_not_in_the_clean_mix():
    write("a/train.jsonl", [asking("gone.png")])
    write("b/train.jsonl", [asking("gone.png"), asking("1.png")])
    found({"datasets": ["a/train.jsonl", "b/train.jsonl"]}, write_clean="clean.json")
    corpus = corpus_of(sources_of("clean.json", None), None, 0)
    assert [(each.name, list(each)) for each in corpus.segments] == [
        ("b/train.jsonl", [asking("1.png")])
    ]


def test_shards_of_an_earlier_copy_do_not_join_the_new_ones():
    write("a/train-0-of-2.jsonl", [asking("1.png")])
    write("a/train-1-of-2.jsonl", [asking("2.png")])
    write("b/train-0-of-1.jsonl", [asking("1.png")])
    Path("clean").mkdir()
    for _ in range(2):
        assert not found("a", write_clean="clean", report="clean/report.jsonl")
    with pytest.raises(safe.RequestError, match=r"0-of-2\.jsonl would be read as a part"):
        found("b", write_clean="clean")


def test_the_summary_names_the_root_that_a_copy_has_left(capsys, tmp_path):
    write("a/train.jsonl", [asking("1.png")])
    write("b/train.jsonl", [asking("1.png")])
    shown = check(capsys, "a/train.jsonl", "--write-clean", "b/clean.jsonl")[1]
    assert f"start from {tmp_path.resolve() / 'a'}," in shown
    assert "several folders" in check(capsys, "*/train.jsonl", "--write-clean", "x/y")[1]
    for copy in ("a/clean.jsonl", "clean.yaml"):
        assert "start from" not in check(capsys, "a/train.jsonl", "--write-clean", copy)[1]


@pytest.mark.parametrize("flag", ["--write-clean", "--report", "--html"])
@pytest.mark.parametrize("naming", [[], ["--config"]])
def test_a_training_yaml_is_not_overwritten(flag, naming, capsys):
    pytest.importorskip("yaml")
    write("a/train.jsonl", [asking("1.png")])
    Path("train.yaml").write_text("stage: sft\n")
    given = ["a/train.jsonl", *naming, "train.yaml", "--for", "llamafactory"]
    code, shown = check(capsys, *given, flag, "train.yaml")
    assert code == 2 and "would overwrite" in shown
    assert Path("train.yaml").read_text() == "stage: sft\n"


@pytest.mark.parametrize("output", ["a/1.png", "a/preview.png"])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_preview_does_not_become_a_frame(output, scheme, tmp_path):
    write("v.jsonl", [{"query": "?", "response": "!", "videos": [f"{scheme}{tmp_path}/a"]}])
    before = {each: each.read_bytes() for each in Path("a").iterdir()}
    assert main(["preview", "v.jsonl", "--record", "0", "-o", output]) == 2
    assert {each: each.read_bytes() for each in Path("a").iterdir()} == before


def test_records_that_are_not_trained_on_have_no_share(capsys):
    write("a/train.jsonl", [asking("1.png")])
    pair = {"prompt": "<image>What?", "chosen": "Red.", "rejected": "Blue.", "images": ["1.png"]}
    write("b/train.jsonl", [pair])
    rows = [line.split() for line in check(capsys, "a", "b/train.jsonl")[1].splitlines()]
    assert ["1", "1", "1", "100.0%", "-", "a"] in rows


def test_a_refused_row_is_shown_without_its_credentials():
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    url = f"http://me:{'hunter2' * 300}@127.0.0.1/1.png"
    row = {"images": [url], "query": "<image><image>", "response": "Two."}
    Path("pandas.jsonl").write_text(json.dumps(row).replace("/", r"\/"))
    write("long.jsonl", [row])
    parquet.write_table(pyarrow.Table.from_pylist([row]), "rows.parquet")
    for name in ("pandas.jsonl", "long.jsonl", "rows.parquet"):
        found(name, html="page.html")
        page = Path("page.html").read_text()
        assert "127.0.0.1/1.png" in page and page.count("hunter2") == 0, name


def test_an_unread_column_is_named_once(capsys):
    write("a/train.jsonl", [asking("1.png", provenance="web")])
    assert check(capsys, "a", "--report", "report.jsonl")[1].count("provenance") == 1
    assert main(["report", "report.jsonl"]) == 0
    assert capsys.readouterr().out.count("provenance") == 1

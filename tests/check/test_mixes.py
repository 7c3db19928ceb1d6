"""Shards, patterns, mixes, roots and ``convert``, and the clean copies of them."""

import csv
import json
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from tests.support.server import reply

pytestmark = pytest.mark.usefixtures("shared_worker")


def asking(image=None, answer="A card.", **columns):
    question = "What?" if image is None else "<image>What?"
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, "image": image, **columns}


def write(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def found(given, **keywords):
    findings = safe.check_dataset(given, workers=1, **keywords)
    return [(each.dataset, each.record, each.kind) for each in findings]


def check(capsys, *arguments):
    code = main(["check", *map(str, arguments), "--workers", "1"])
    return code, "".join(capsys.readouterr())


GONE = "MediaNotFoundError"
MIX = {
    "datasets": [
        {"path": "shards", "repeat": 3},
        {"path": "b/train.jsonl", "root": "b/images.zip", "name": "charts", "max_pixels": 3136},
        {"path": "c/train.jsonl", "name": "text"},
    ]
}


@pytest.fixture(autouse=True)
def datasets(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write("shards/part-2.jsonl", [asking("a.png", source="web"), asking("gone.png")])
    write("shards/part-10.jsonl", [asking("gone.png")])
    Image.new("RGB", (112, 112), "red").save("shards/a.png")
    write("b/train.jsonl", [asking("gone.png"), asking("x/b.png")])
    with zipfile.ZipFile("b/images.zip", "w") as archive:
        archive.write("shards/a.png", "x/b.png")
        archive.write("media/cut.jpg", "x/cut.jpg")
    write("c/train.jsonl", [asking()])
    write("mix.json", [MIX])


IN_SHARDS = [("shards/part-2.jsonl", 1, GONE), ("shards/part-10.jsonl", 0, GONE)]


def test_every_way_to_name_shards():
    files = ["shards/part-2.jsonl", "shards/part-10.jsonl"]
    for given in ("shards", "shards/part-*.jsonl", files):
        assert found(given) == IN_SHARDS
    assert found(MIX) == found("mix.json") == [*IN_SHARDS, ("charts", 0, GONE)]
    assert found("shards/*-2.jsonl") == [(None, 1, GONE)]


def test_a_folder_of_media_stays_one_whatever_describes_its_files():
    before = found("media", depth="quick", report="media/r.jsonl", write_clean="media/ok.jsonl")
    write("media/metadata.jsonl", [{"file_name": "good.jpg", "question": "?", "answer": "!"}])
    write("media/good.json", [{"prompt": "a test card"}])
    Path("media/sizes.csv").write_text("name;width\ngood.jpg;3\n")
    assert before and found("media", depth="quick") == before


def test_the_summary_has_a_row_for_each_dataset(capsys):
    code, shown = check(capsys, "mix.json")
    rows = [line.split() for line in shown.splitlines()]
    assert code == 1 and "assume patch size 14" in shown
    assert ["3", "1", "3", "92.3%", "-", "shards", "source"] in rows  # 3 x 16 tokens, against 4
    assert ["2", "1", "1", "7.7%", "-", "charts"] in rows
    assert ["1", "1", "1", "0.0%", "-", "text"] in rows
    assert "assume" not in check(capsys, "mix.json", "--patch-size", 16)[1]


@pytest.mark.parametrize(
    ("named", "mix"),
    [("b/clean.yaml", "b/clean.yaml"), ("v[1].json", "v[1].json"), ("out", "out/mix.json")],
)
def test_the_clean_copy_of_a_mix_is_a_mix(named, mix, folder, monkeypatch, capsys):
    yaml = pytest.importorskip("yaml")
    for _ in range(2):
        found("mix.json", write_clean=named)
    monkeypatch.chdir(folder / "media")
    code, shown = check(capsys, folder / mix)
    assert code == 0 and "3 records with 2 images and videos: 3 usable" in shown
    first, second, _ = yaml.safe_load((folder / mix).read_text())["datasets"]
    assert (first["repeat"], first["root"]) == (3, str(folder / "shards"))
    assert (second["name"], second["max_pixels"]) == ("charts", 3136)


def test_files_of_one_name_are_cleaned_together():
    write("d/train.jsonl", [asking("../shards/a.png"), asking("gone.png")])
    found(["c/train.jsonl", "d/train.jsonl"], write_clean="out")
    assert read("out/c/train.jsonl") == [asking()]
    assert read("out/d/train.jsonl") == [asking("../shards/a.png")]


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ("shards", "shards/clean"),
        ("mix.json", "shards/clean.yaml"),
        ("shards/*-2*.jsonl", "shards/clean-2.jsonl"),
        ({"datasets": ["shards/**/*.jsonl"]}, "shards/deep/clean.json"),
        ("mix.json", "mix.json"),
        ("mix.json", "."),
    ],
)
def test_a_clean_copy_never_joins_or_replaces_its_input(given, clean, folder):
    if clean.endswith(".yaml"):
        pytest.importorskip("yaml")
    before = sorted(folder.rglob("*"))
    with pytest.raises(safe.RequestError, match="would be read as a part|would overwrite"):
        found(given, write_clean=clean)
    assert sorted(folder.rglob("*")) == before


def test_a_shard_of_an_earlier_copy_is_not_taken_into_the_new_one():
    write("shards/part-11.jsonl", [asking()])
    found("mix.json", write_clean="clean.json")
    Path("shards/part-11.jsonl").unlink()
    with pytest.raises(safe.RequestError, match="part-11.jsonl would be read"):
        found("mix.json", write_clean="clean.json")


def test_roots(server, jpeg, capsys):
    url = server.url("/set/x/b.png", reply(body=jpeg()))
    assert [each[1] for each in found("b/train.jsonl", root=url.removesuffix("x/b.png"))] == [0]
    code, shown = check(capsys, "b/train.jsonl", "--root", "b", "--root", "c")
    assert code == 2 and "mix" in shown
    code, shown = check(capsys, "b/train.jsonl", "--root", "b/images.zip", "--for", "swift")
    assert code == 2 and "must be a folder" in shown


def test_the_advice_names_an_archive_beside_the_file(capsys):
    assert "b/images.zip, give it as the root" in check(capsys, "b/train.jsonl")[1]
    assert "give it as" not in check(capsys, "b/train.jsonl", "--root", "b/images.zip")[1]
    tarfile.open("b/videos.tar.gz", "w:gz").close()
    Path("b/images.zip").unlink()
    shown = check(capsys, "b/train.jsonl")[1]
    assert "b/videos.tar.gz, unpack it" in shown and "--root" not in shown
    shown = check(capsys, "shards/part-10.jsonl", "shards/part-2.jsonl")[1]
    assert shown.count("The media of") == shown.count("The media of shards/part-10.jsonl") == 1


CONVERTER = """
from qwen_vl_safe import InvalidElementError

def to_chat(row):
    if row["said"] == "spam":
        raise InvalidElementError("it is spam")
    return {"query": "What?", "response": row.pop("said"), "images": [row["shot"]]}
"""


def test_convert(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.delitem(sys.modules, "my_layout", raising=False)
    Path("my_layout.py").write_text(CONVERTER)
    rows = [{"shot": "shards/a.png", "said": said} for said in ("Red.", "spam")]
    write("own.jsonl", rows)
    flags = ["own.jsonl", "--convert", "my_layout:to_chat"]
    code, shown = check(capsys, *flags, "--write-clean", "clean.jsonl")
    assert code == 1 and "it is spam" in shown and read("clean.jsonl") == rows[:1]
    assert main(["preview", *flags, "--record", "0"]) == 0
    assert "* assistant: Red." in capsys.readouterr().out
    assert "cannot go with" in check(capsys, *flags, "--write-repaired", "new")[1]
    write("own.jsonl", [*rows, {"said": "Blue."}])
    code, shown = check(capsys, *flags, "--write-clean", "second.jsonl")
    assert code == 2 and "KeyError" in shown and not Path("second.jsonl").exists()
    with pytest.raises(KeyError):
        found("own.jsonl", convert=lambda row: asking(row["shot"]))


def test_a_report_is_not_resumed_under_another_mix_or_function():
    def unfinished(given, **keywords):
        findings = found(given, report="report.jsonl", **keywords)
        write("report.jsonl", read("report.jsonl")[:-1])
        return [record for _, record, _ in findings]

    for root, bad in (("b/images.zip", [0]), ("b", [0, 1])):
        assert unfinished({"datasets": [{"path": "b/train.jsonl", "root": root}]}) == bad
    assert unfinished("c/train.jsonl", convert=lambda row: asking("gone.png")) == [0]
    assert unfinished("c/train.jsonl", convert=lambda row: asking("../shards/a.png")) == []


def test_preview_counts_through_a_mix(capsys):
    for flags in (["--record", "4"], ["--dataset", "charts", "--record", "1"]):
        assert main(["preview", "mix.json", *flags]) == 0
        shown = capsys.readouterr().out
        assert "charts, record 1" in shown and "image of 56x56" in shown
    assert main(["preview", "mix.json", "--record", "6"]) == 2


PARTS = [
    {"role": "user", "content": [{"type": "image", "image": "media/cut.jpg"}]},
    {"role": "assistant", "content": "Cut."},
]


def inline_tags():
    turns = [{"from": "user", "value": "A <img>media/cut.jpg</img>?"}, asking()["conversations"][1]]
    return write("data.jsonl", [{"conversations": turns}]), None


def json_in_csv():
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(PARTS)]])
    return Path("data.csv"), None


def parquet_with_json(kind, value):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = arrow.array([value]).cast(kind(arrow))
    parquet.write_table(arrow.table({"messages": column}), "data.parquet")
    return Path("data.parquet"), None


def json_column():
    return parquet_with_json(lambda arrow: arrow.json_(), json.dumps(PARTS))


def list_of_json():
    return parquet_with_json(lambda a: a.list_(a.json_()), list(map(json.dumps, PARTS)))


def json_in_a_struct():
    def kind(arrow):
        return arrow.list_(arrow.struct({"role": arrow.string(), "content": arrow.json_()}))

    return parquet_with_json(kind, [{**t, "content": json.dumps(t["content"])} for t in PARTS])


def member_of_an_archive():
    return write("data.jsonl", [asking("x/cut.jpg")]), "b/images.zip"


@pytest.mark.parametrize(
    "layout",
    [inline_tags, json_in_csv, json_column, list_of_json, json_in_a_struct, member_of_an_archive],
)
def test_repaired_copies_in_every_layout(layout):
    path, root = layout()
    clean = f"clean{path.suffix}"
    assert found(path, root=root, write_clean=clean, write_repaired="new") == [
        (None, 0, "truncated")
    ]
    assert found(clean, root=root) == []
    (copy,) = Path("new").iterdir()
    copy.unlink()
    assert found(clean, root=root) == [(None, 0, GONE)]


@pytest.mark.slow
def test_a_mix_its_clean_copy_and_its_lengths_agree_with_chat_dataset(capsys):
    from tests.inputs.real_templates import make_processor

    (processor := make_processor("3")).save_pretrained("processor")
    flags = [
        "--processor",
        "processor",
        "--lengths",
        "lengths.jsonl",
        "--write-clean",
        "clean.json",
    ]
    _, shown = check(capsys, "mix.json", *flags)
    lines = read("lengths.jsonl")
    names = ["shards/part-2.jsonl"] * 2 + ["shards/part-10.jsonl", "charts", "charts", "text"]
    assert [line["dataset"] for line in lines] == names
    dataset = safe.ChatDataset("clean.json", processor, lengths="lengths.jsonl")
    samples = [dataset[number] for number in range(len(dataset))]
    assert list(dataset.lengths) == [each["input_ids"].numel() for each in samples]
    (learned,) = {int((each["labels"] != -100).sum()) for each in samples}
    share = lines[0]["tokens"] * 3 / sum(dataset.lengths)
    row = ["3", "1", "3", f"{share:.1%}", str(learned), "shards", "source"]
    assert len(samples) == 5 and row in [line.split() for line in shown.splitlines()]

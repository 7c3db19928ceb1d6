"""Each trainer's layout rules. tests/frameworks/real holds five of them to the real trainers."""

import json
import random

import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._check.inputs import inputs_of
from qwen_vl_safe._check.reading import reader_for
from qwen_vl_safe._check.settings import settings_for, trainer_for
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._frameworks import columns

pytestmark = pytest.mark.usefixtures("shared_worker")


def reader(host, folder):
    (path := folder / "data.jsonl").touch()
    settings = settings_for(None, "load", 14, trainer_for(host), None, None, None, {})
    return reader_for(settings, inputs_of([str(path)], None, None).shards[None])


def asking(content, key="messages", **columns):
    return {
        key: [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}],
        **columns,
    }


def llava(text, **columns):
    return {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "A"}],
        **columns,
    }


BLOCK = {"type": "image", "source": {"type": "url", "url": "a.jpg"}}
VERSION_1 = {"messages": [{"role": "user", "content": [{"type": "image_url", "value": "a.jpg"}]}]}
REJECTS, TAGS, FINETUNE = "trainer_rejects", "tag_mismatch", "qwen-vl-finetune"
# The trainer, the record, and its fault or else how many files it names.
CASES = [
    (None, VERSION_1, 1),
    (None, asking([BLOCK]), 1),
    (None, asking("<image>", images=["a"], rejected_images=["b"], rejected_videos=["c"]), 3),
    (None, asking("<audio>", audios=["a.wav"]), 1),
    (None, asking("<image>", images=["a.jpg"] * 2), TAGS),
    ("swift", asking("No tag", images=["a.jpg"], rejected_images=["b.jpg"]), 2),
    ("swift", asking("<image> is a tag"), 0),
    ("swift", asking([BLOCK], images=["a.jpg"]), REJECTS),
    ("swift", {"query": "Q", "response": "A", "video": "a.mp4"}, 1),
    ("llamafactory", VERSION_1, 1),
    ("llamafactory", llava("<image>", images=["a.jpg"]), 1),
    ("llamafactory", {"instruction": "<video>", "output": "A", "videos": ["a.mp4"]}, 1),
    ("llamafactory", asking("<image> is a tag"), TAGS),
    ("llamafactory", asking("<image>", images=["https://localhost/a.jpg"]), REJECTS),
    ("transformers", asking("No tag", images=["a.jpg"]), 1),
    ("transformers", asking([{"type": "image"}], images=["a.jpg", "b.jpg"]), REJECTS),
    ("transformers", llava("<video>", video_frames=["a.jpg"]), TAGS),
    (FINETUNE, llava("<image><video>", image=["a.jpg"], video="a.mp4"), 2),
    (FINETUNE, llava("<video>", video=[["a.jpg"]]), REJECTS),
    (FINETUNE, llava("<image>", image="https://localhost/a.jpg"), REJECTS),
    (FINETUNE, [llava("<image>", image="a.jpg")] * 2, 2),
    (FINETUNE, [llava("<image>", image="a.jpg"), llava("<image>")], TAGS),
    (None, [llava("<image>", image="a.jpg")] * 2, 2),
    (None, asking("<image>", images=["a.jpg"], objects={"bbox": [[1, 2]], "image_id": [0]}), 1),
    ("llamafactory", {"text": "For pretraining."}, 0),
    ("verl", asking("<image> is a tag", "prompt"), 0),
    ("verl", asking("No tag", "prompt", images=["a.jpg"]), TAGS),
    ("verl", asking("<video>", "prompt", videos=[{"video": "a.mp4", "fps": 1}]), 1),
    ("verl", asking("<image>", "prompt", images=[{"bytes": None, "path": "a.jpg"}]), REJECTS),
    ("ovis", llava("<video>", video_frames=["a.jpg"]), 1),
    ("ovis", llava("<video>", video="a.mp4", video_frames=[]), REJECTS),
    ("ovis", llava("<video>", video="a.mp4", image=None), REJECTS),
    ("ovis", llava("<video>", video="a.mp4", image="a.jpg"), TAGS),
]


@pytest.mark.parametrize(("host", "record", "expected"), CASES)
def test_layout_rules(tmp_path, host, record, expected):
    reading = reader(host, tmp_path)(record)
    assert (reading.faults[0][0] if reading.faults else len(reading.tasks)) == expected


@pytest.mark.parametrize(
    "host", [None, "swift", "llamafactory", "transformers", "verl", "ovis", FINETUNE]
)
def test_a_field_of_any_type_gives_a_verdict(tmp_path, host):
    layout, rng = reader(host, tmp_path), random.Random(0)

    def spoiled(value):
        if rng.random() < 0.1:
            return rng.choice([None, 7, True, "", "[{", "a\0", [], [[]], [None], {}, {"type": []}])
        if isinstance(value, dict):
            return {key: spoiled(each) for key, each in value.items() if rng.random() < 0.97}
        return list(map(spoiled, value)) if isinstance(value, list) else value

    for _, record, _ in CASES * 30:
        reading = layout(spoiled(record))
        assert reading.faults or reading.chat is None or isinstance(reading.chat.messages, list)


def test_llamafactory_follows_dataset_info(tmp_path):
    entry = {
        "file_name": "data.json",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "pics"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    reading = trainer_for("llamafactory").interpreter(tmp_path / "data.json", None)(
        llava("<image>", pics=["a.jpg"])
    )
    assert [task.part for task in reading.tasks] == [{"image": str(tmp_path / "a.jpg")}]


def test_ovis_is_told_what_a_file_needs_and_gets_an_array(folder):
    records = [llava("<image>", image=f"media/{name}.jpg") for name in ("good", "cut")]
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-16")
    cut, flaw = safe.check_dataset(path, host="ovis", workers=1, write_clean=folder / "clean.json")
    assert (cut.record, cut.severity, cut.kind) == (1, "error", "needs_repair")
    assert cut.detail.endswith("in Ovis it needs --write-repaired") and "JSON array" in flaw.detail
    assert json.loads((folder / "clean.json").read_text("utf-8")) == records[:1]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_records_that_mix_a_columns_types_are_errors(folder):
    good = asking("<image>", images=["media/good.jpg"], id="a")
    records = [{**good, "id": 0}, good, {**good, "images": "media/good.jpg"}, good]
    path, clean = write(folder / "data.jsonl", records), folder / "clean.jsonl"
    first, second = safe.check_dataset(path, host="llamafactory", workers=1, write_clean=clean)
    assert (first.record, second.record, second.line, second.severity) == (0, 2, 3, "error")
    assert "the column 'id' holds a number here, and text in record 1" in first.detail
    assert "'images' holds text here, and a list in record 0" in second.detail
    assert clean.read_text() == write(folder / "expected", [good] * 2).read_text()
    assert not list(safe.check_dataset(path, host="swift", root=folder, workers=1))


def test_a_column_that_comes_late_costs_no_record(folder, monkeypatch):
    monkeypatch.setattr(columns, "_FIRST_CHUNK_BYTES", 150)
    records = [asking("Only text.")] * 3 + [asking("<image>", images=["media/good.jpg"])] * 2
    path, clean = write(folder / "data.jsonl", records), folder / "clean.jsonl"
    keywords = {"host": "swift", "root": folder, "workers": 1}
    (flaw,) = safe.check_dataset(path, write_clean=clean, **keywords)
    assert (flaw.record, flaw.line, flaw.kind) == (3, 4, "malformed_file")
    assert "the column 'images' has no value in the first" in flaw.detail
    assert json.loads(clean.read_text()) == records and not list(
        safe.check_dataset(clean, **keywords)
    )


def test_llamafactory_needs_media_among_its_first_records(folder):
    records = [asking("Only text.")] * 1000 + [asking("<video>", videos=["media/good.mp4"])]
    keywords = {"host": "llamafactory", "workers": 1, "depth": "quick"}
    (flaw,) = safe.check_dataset(write(folder / "data.jsonl", records), **keywords)
    assert "'videos' is empty from record 0 until record 1000" in flaw.detail
    assert not list(safe.check_dataset(write(folder / "data.jsonl", records[1:]), **keywords))


def test_odd_boxes_and_answers_are_remarks(folder, capsys):
    def marking(answer, **columns):
        turns = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": answer}]
        return {"messages": turns, "images": ["media/good.jpg"], **columns}

    records = [
        marking('{"bbox_2d": [0, 0, 1000, 1000]}', objects={"bbox": [[0, 0, 320, 240]]}),
        marking('{"bbox_2d": [0, 0, 1200, 900]}'),
        marking("<bbox>", objects={"bbox": [[0, 0, 240, 320]]}),
        marking("<|box_start|>(500,500),(100,900)<|box_end|>"),
        marking('{"bbox_2d": [1, 2, 3]}'),
        marking(" "),
        marking(""),
        {"messages": [{"role": "user", "content": "And?"}]},
        {"prompt": [{"role": "user", "content": "For reinforcement learning."}]},
    ]
    path, clean = write(folder / "data.jsonl", records), folder / "clean.jsonl"
    flags = ["--workers", "1", "--patch-size", "16", "--write-clean", str(clean)]
    assert main(["check", str(path), *flags]) == 0 and clean.read_bytes() == path.read_bytes()
    assert [line for line in capsys.readouterr().out.splitlines() if "(record" in line] == [
        "Images with a box that is inverted: 1 (record 3)",
        "Images with a box that reaches outside the image: 2 (record 1, record 2)",
        "Prompts without an answer to learn, as for RL or evaluation, which ChatDataset does not "
        "train on: 2 (record 7, record 8)",
        "Records that do not end with an answer: 1 (record 7)",
        "Records with a box that is not 2 or 4 numbers: 1 (record 4)",
        "Records with an empty answer: 2 (record 5, record 6)",
    ]


def test_formats_that_transformers_cannot_decode(folder):
    first, second = Image.new("RGB", (64, 64), "red"), Image.new("RGB", (64, 64), "blue")
    first.save(folder / "still.gif")
    first.save(folder / "moving.gif", save_all=True, append_images=[second])
    first.convert("1").save(folder / "fax.tif")
    first.save(folder / "misnamed.jpg", "BMP")
    names = ["still.gif", "moving.gif", "fax.tif", "misnamed.jpg"]
    path = write(folder / "data.jsonl", [asking("<image>", images=[name]) for name in names])
    findings = safe.check_dataset(path, host="transformers", root=folder, workers=1)
    assert [(each.record, each.kind) for each in findings] == [
        (n, "needs_repair") for n in (1, 2, 3)
    ]
    assert not list(safe.check_dataset(path, host="swift", root=folder, workers=1))


def test_ms_swift_does_not_turn_a_photo(folder, capsys):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 32)).save(folder / "phone.jpg", exif=exif)
    path = write(folder / "data.jsonl", [asking("<image>", images=[str(folder / "phone.jpg")])])
    assert main(["check", str(path), "--workers", "1", "--hosts", "swift"]) == 0
    assert "loaded as stored, though a viewer turns them by EXIF: 1" in capsys.readouterr().out


def test_llamafactory_takes_its_datasets_and_budgets_from_the_yaml(folder, capsys):
    pytest.importorskip("yaml")
    entry = {"formatting": "sharegpt", "columns": {"messages": "conversations", "images": "pics"}}
    info = {"mine": {"file_name": "sub/data.jsonl", **entry}}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "sub").mkdir()
    write(folder / "sub/data.jsonl", [llava("<image>", pics=["good.jpg"])])
    settings = f"dataset: mine\ndataset_dir: {folder}\nmedia_dir: {folder}/media\n"
    (config := folder / "train.yaml").write_text(f"{settings}image_max_pixels: 1e4\n")
    assert main(["check", str(config), "--for", "llamafactory", "--workers", "1"]) == 0
    assert "Vision tokens per record: min 12," in capsys.readouterr().out
    for wrong, told in {
        "video_fps: fast": "video_fps must be a number",
        "image_min_pixels: 999999": "is above image_max_pixels",
        "dataset: other": "no local file for the dataset 'other'",
        "a: [": "cannot read",
    }.items():
        config.write_text(f"{settings}{wrong}\n")
        with pytest.raises(safe.RequestError, match=told):
            safe.check_dataset(config, host="llamafactory")


def test_a_pack_is_kept_or_left_out_whole(folder):
    good, cut, absent = (llava("<image>", image=f"{n}.jpg") for n in ("good", "cut", "absent"))
    (path := folder / "data.json").write_text(json.dumps([[good, absent], [good, cut]], indent=2))
    keywords = {"host": FINETUNE, "root": folder / "media", "workers": 1}
    outputs = {"write_clean": folder / "clean.jsonl", "write_repaired": folder / "repaired"}
    findings = safe.check_dataset(path, **outputs, **keywords)
    assert [(each.record, each.severity) for each in findings] == [(0, "error"), (1, "repaired")]
    (line,) = (folder / "clean.jsonl").read_text().splitlines()
    assert json.loads(line)[0] == good and json.loads(line)[1]["image"].endswith(".png")
    (folder / "clean.jsonl").write_text(f"{line}\n\n{line}\n")
    (flaw,) = safe.check_dataset(folder / "clean.jsonl", **keywords)
    assert (flaw.line, flaw.detail) == (2, "qwen-vl-finetune fails on a blank line")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"host": "axolotl"}, "host must be one of"),
        ({"host": "lerobot"}, "not a LeRobot dataset"),
        ({"host": "llamafactory", "video_start": 1}, "no setting like video_start"),
        ({"max_tokens": 5}, "needs a processor"),
        ({"lengths": "lengths.jsonl"}, "come from a processor"),
        ({"processor": "Qwen/Qwen3-VL-2B"}, "folder of a saved one"),
        ({"write_repaired": "repaired", "depth": "quick"}, "cannot write repairs"),
        ({"max_pixels": -1}, "max_pixels must be"),
        ({"colour": 1}, "does not take colour"),
    ],
)
def test_wrong_arguments(tmp_path, keywords, message):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(llava("<image>", image="a.jpg")))
    with pytest.raises(safe.RequestError, match=message):
        safe.check_dataset(path, **keywords)

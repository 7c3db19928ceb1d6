"""Each layout gives exactly its planted faults, and its cleaned copy checks clean."""

import gzip
import json

import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._datasets.tables import open_table
from tests.support.calls import chat

pytestmark = pytest.mark.usefixtures("shared_worker")

# One media item a record; the first and last are good.
ITEMS = [
    ("image", "media/good.jpg"),
    ("image", "media/absent.jpg"),
    ("image", "media/cut.jpg"),
    ("video", "media/pointer.mp4"),
    ("frames", []),
    ("frames", ["media/good.jpg", "media/page.jpg"]),
    ("video", "media/good.mp4"),
]
PLANTED = [
    (1, "error", "MediaNotFoundError"),
    (2, "repaired", "truncated"),
    (3, "error", "DecodeError"),
    (4, "error", "EmptyVideoError"),
    (5, "repaired", "frames_replaced"),
]


def tag(kind):
    return "<image>" if kind == "image" else "<video>"


def parts(kind, source):
    return {"messages": chat({"image" if kind == "image" else "video": source})}


def llava(kind, source):
    return {
        "conversations": [{"from": "human", "value": f"{tag(kind)}\nWhat?"}],
        "video_frames" if kind == "frames" else kind: source,
    }


def plural(kind, source):
    return {
        "messages": [{"role": "user", "content": f"{tag(kind)}Wie gehts, 世界?"}],
        "images" if kind == "image" else "videos": [source],
    }


def check(path, **keywords):
    return list(safe.check_dataset(path, workers=1, **keywords))


def brief(findings):
    return [(each.record, each.severity, each.kind) for each in findings]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def assert_planted_then_clean(path, clean):
    assert brief(check(path, write_clean=clean)) == PLANTED
    assert brief(check(clean)) == [(1, *PLANTED[1][1:]), (2, *PLANTED[4][1:])]


@pytest.mark.parametrize("layout", [parts, llava, plural, lambda *item: parts(*item)["messages"]])
@pytest.mark.parametrize("as_array", [False, True])
def test_text_layouts(folder, layout, as_array):
    records = [layout(*item) for item in ITEMS]
    (path := folder / "data.json").write_text(
        json.dumps(records, indent=1) if as_array else lines(records)
    )
    assert_planted_then_clean(path, clean := folder / "clean.json")
    kept = [records[index] for index in (0, 2, 5, 6)]
    assert json.loads(clean.read_text()) == kept if as_array else clean.read_text() == lines(kept)


def test_parquet(folder):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def row(kind, source):
        data = (
            (folder / source).read_bytes()
            if kind == "image" and (folder / source).exists()
            else None
        )
        return {
            "prompt": [{"role": "user", "content": tag(kind)}],
            "images": [{"bytes": data, "path": source}] if kind == "image" else None,
            "videos": [{"video": source, "fps": 1}] if kind == "video" else None,
            "video_frames": source if kind == "frames" else None,
        }

    table = arrow.Table.from_pylist([row(*item) for item in ITEMS])
    parquet.write_table(table, path := folder / "data.parquet", row_group_size=3)
    assert_planted_then_clean(path, folder / "clean.parquet")
    assert parquet.read_table(folder / "clean.parquet").equals(
        parquet.read_table(path).take([0, 2, 5, 6])
    )


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "backslashes": lambda text: text.replace("media/", "media\\\\").encode(),
    "no last newline": lambda text: text.strip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("as_array", [False, True])
def test_files_as_people_save_them(folder, saving, as_array):
    records = [plural(*item) for item in ITEMS]
    text = json.dumps(records, indent=2, ensure_ascii=False) if as_array else lines(records)
    (path := folder / "data.json").write_bytes(SAVINGS[saving](text))
    assert_planted_then_clean(path, folder / "clean.json.gz")


@pytest.mark.parametrize("saving", [s for s in SAVINGS if s not in ("blank lines", "backslashes")])
def test_csv(folder, saving):
    rows = [
        "query,response,images\n",
        '"<image>Two\nlines, ""quoted"", 世界",Yes.,media/good.jpg\n',
        "<image>Gone?,Yes.,media/absent.jpg\n",
        "<image>One comma, too many?,Yes.,media/good.jpg\n",
        f"<image>{'Long. ' * 30_000},Yes.,media/cut.jpg\n",
    ]
    (path := folder / "data.csv").write_bytes(SAVINGS[saving]("".join(rows)))
    findings = check(path, write_clean=folder / "clean.csv", write_repaired=folder / "repaired")
    assert [(each.record, each.line, each.kind) for each in findings] == [
        (1, 4, "MediaNotFoundError"), (2, 5, "malformed_record"), (3, 6, "truncated"),
    ]  # fmt: skip
    first, second = (row.value for row in open_table(folder / "clean.csv").rows())
    assert first == next(open_table(path).rows()).value and "世界" in first["query"]
    assert second["images"].endswith(".png") and not check(folder / "clean.csv")


def test_csv_that_cannot_be_read_says_why(folder):
    (path := folder / "data.csv").write_text("query;images\n<image>;media/good.jpg\n")
    with pytest.raises(safe.RequestError, match="separated by semicolons"):
        check(path)
    path.write_text("My export,\nquery,images\n<image>,media/good.jpg\n")
    with pytest.raises(safe.RequestError, match="found the keys .'My export'"):
        check(path)
    path.write_text("query,images\n<image>,media/good.jpg\n,\n")
    assert [(each.line, each.detail) for each in check(path)] == [(3, "an empty row")]
    path.write_text('images,response\nmedia/good.jpg,A\nmedia/good.jpg,"B\nmedia/good.jpg,C\n')
    (flaw,) = check(path, write_clean=folder / "clean.csv")
    assert (flaw.kind, flaw.line) == ("unread_rest", 3) and not (folder / "clean.csv").exists()


def test_faults_of_the_records_themselves(folder):
    good = llava("image", "media/good.jpg")
    text = (
        lines([good])
        + '\n{"cut": \n'
        + lines(
            [
                {**good, "image": [good["image"]] * 2},
                {"other": 1},
                {**good, "image": None},
                {"messages": chat()},
                good,
            ]
        )
    )
    (path := folder / "data.jsonl").write_text(text)
    assert [(each.line, each.kind) for each in check(path)] == [
        (3, "malformed_record"), (4, "tag_mismatch"), (5, "unknown_layout"), (6, "tag_mismatch"),
    ]  # fmt: skip


def test_a_broken_element_of_an_array(folder):
    records = [llava("image", name) for name in ("media/good.jpg", "BROKEN", "absent.jpg")]
    (path := folder / "data.json").write_text(
        json.dumps(records, indent=2).replace('"BROKEN"', '"')
    )
    assert [(each.line, each.kind) for each in check(path)] == [
        (11, "malformed_record"),
        (20, "MediaNotFoundError"),
    ]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('{"jpg": "a.jpg", "caption": "x"}', "'jpg', 'caption'"),
        ("path,label\na.jpg,1", "not valid JSON"),
        ("", "no records"),
        ('{"messages": [], "pic": "a.jpg"}', "'pic'"),
    ],
)
def test_unknown_layout(tmp_path, text, shown):
    (path := tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(safe.RequestError, match=f"{shown}.*expected.*'images'"):
        safe.check_dataset(path)


def test_folder_of_media_at_each_depth(folder):
    def kinds(path, **keywords):
        return {each.source.rpartition("/")[2]: each.severity for each in check(path, **keywords)}

    errors = {"page.jpg": "error", "pointer.mp4": "error"}
    repairs = {"cut.jpg": "repaired", "holed.mp4": "repaired"}
    assert kinds(folder / "media", depth="quick") == errors
    assert kinds(folder / "media", write_clean=folder / "clean.jsonl") == errors | repairs
    assert kinds(folder / "clean.jsonl") == repairs


def test_only_a_full_check_sees_damage_between_the_samples(folder):
    (path := folder / "data.jsonl").write_text(
        lines([chat({"video": "media/holed.mp4", "nframes": 2})] * 2)
    )
    assert not check(path)
    assert [each.kind for each in check(path, depth="full")] == ["frames_replaced"] * 2
    assert [
        each.kind for each in check(path, depth="full", options=safe.Options(max_damage=0))
    ] == ["DecodeError"] * 2


@pytest.mark.parametrize(("mode", "progressive"), [("L", False), ("RGB", True)])
def test_every_jpegs_scan_is_verified_unless_the_check_is_quick(folder, mode, progressive):
    picture = Image.open(folder / "media/good.jpg").convert(mode)
    picture.save(path := folder / "closed.jpg", progressive=progressive)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10] + b"\xff\xd9")
    assert [each.kind for each in check(path)] == ["truncated"] and not check(path, depth="quick")


def test_further_pages_are_a_remark(tmp_path, capsys):
    page = Image.new("RGB", (64, 64))
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    assert main(["check", str(tmp_path), "--workers", "1"]) == 0
    shown = capsys.readouterr().out
    assert "only the first is used: 1 (record 0)" in shown and "when displayed" not in shown


def test_outputs_never_replace_other_files(folder):
    (path := folder / "data.jsonl").write_text(text := lines([llava(*ITEMS[1])]))
    (link := folder / "link.jsonl").symlink_to(path)
    (notes := folder / "notes.txt").write_text("mine")
    for keywords in (
        {"write_clean": path},
        {"write_clean": link},
        {"report": path},
        {"report": notes},
    ):
        with pytest.raises(safe.RequestError):
            check(path, **keywords)
    assert (path.read_text(), notes.read_text()) == (text, "mine")


def test_audio_is_decoded_unless_the_check_is_quick(tmp_path, sounds):
    (tmp_path / "cut.flac").write_bytes(sounds.bytes("stereo.flac")[:400_000])
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    names = [sounds("mono.wav"), "cut.flac", "page.wav", "absent.wav"]
    records = [{"messages": [{"role": "user", "content": "<audio>"}], "audios": [n]} for n in names]
    records.append({"messages": chat({"type": "audio", "audio": names[0], "audio_start": 20})})
    (path := tmp_path / "sounds.jsonl").write_text("\n".join(map(json.dumps, records)))

    def found(**keywords):
        findings = safe.check_dataset(path, workers=1, **keywords)
        return [(each.record, each.kind) for each in findings if each.severity != "remark"]

    missing = (3, "MediaNotFoundError")
    assert found() == [(1, "truncated"), (2, "DecodeError"), missing, (4, "EmptyVideoError")]
    assert found(depth="quick") == [missing]

"""Lengths, repaired copies, several inputs, and reports that the release wrote."""

import base64
import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

import qwen_vl_safe as safe
from qwen_vl_safe._check import report
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._datasets.lengths_file import LengthsFile
from tests.support.calls import ROOT, chat
from tests.support.server import reply

pytestmark = pytest.mark.usefixtures("shared_worker")


def read_lengths(path, records):
    return LengthsFile(path).lengths_of(path.name, records)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_lengths_are_those_of_prepare_inputs(folder, monkeypatch):
    from tests.inputs.real_templates import make_processor, turn

    (processor := make_processor("3")).save_pretrained(folder / "processor")
    image, video = {"image": "media/good.jpg"}, {"video": "media/good.mp4"}
    conversations = [
        [turn("user", image, "What?"), turn("assistant", "That.")],
        [turn("user", {"video": ["media/good.jpg"] * 3}, {**video, "nframes": 2}, image)],
        [turn("user", "Only text.")],
        [turn("user", video, "Long. " * 300)],
        [turn("system", image), turn("user", "What?")],
    ]
    path = write(folder / "data.jsonl", [{"messages": each} for each in conversations])
    monkeypatch.chdir(folder)
    monkeypatch.setattr(report, "_MARK_EVERY_S", 0)
    budget = {"fps": 1, "max_pixels": 140_000}
    files = {"processor": "processor", "lengths": "lengths.jsonl", "report": "report.jsonl"}
    scan = safe.check_dataset(path, workers=1, max_tokens=1500, **files, **budget)
    assert [(each.record, each.kind) for each in scan] == [
        (3, "too_long"),
        (4, "InvalidElementError"),
    ]
    real = [
        safe.prepare_inputs(processor, each, **budget)["input_ids"].numel()
        for each in conversations[:4]
    ]
    lengths = read(folder / "lengths.jsonl")
    assert [line["tokens"] for line in lengths] == [*real, None]
    assert [line["usable"] for line in lengths] == [True, True, True, False, False]
    records = [{"messages": each, "unused": None} for each in conversations]
    assert list(read_lengths(folder / "lengths.jsonl", records)) == [*real, -1]
    assert list(read_lengths(folder / "lengths.jsonl", records[:3])) == real[:3]  # the clean copy
    for others in (records[::-1], records[:2], [*records, records[0]], [records[0]] * 5):
        with pytest.raises(safe.RequestError, match="is for other data"):
            read_lengths(folder / "lengths.jsonl", others)

    write(folder / "report.jsonl", read(folder / "report.jsonl")[:-1])  # as if it had been killed
    shutil.rmtree(folder / "media")
    list(safe.check_dataset(path, workers=1, max_tokens=1500, **files, **budget))
    assert read(folder / "lengths.jsonl") == lengths


@pytest.mark.slow
def test_lengths_stay_in_order_and_fit_the_repaired_copy(folder, server, jpeg):
    from tests.inputs.real_templates import make_processor

    make_processor("3").save_pretrained(folder / "processor")
    limited = reply(429, Retry_After="3600")
    recovers, busy = server.url("/a", limited, reply(body=jpeg())), server.url("/b", limited)
    sources = [recovers, busy, "media/absent.jpg", "media/cut.jpg"]
    path = write(folder / "data.jsonl", [{"messages": chat({"image": each})} for each in sources])
    names = ("processor", "lengths", "write_clean", "write_repaired")
    list(safe.check_dataset(path, workers=1, **{name: folder / name for name in names}))
    lines = read(folder / "lengths")
    assert [(line["record"], bool(line["tokens"]), line["usable"]) for line in lines] == [
        (0, True, True), (1, False, True), (2, False, False), (3, True, True),
    ]  # fmt: skip
    lengths = read_lengths(folder / "lengths", read(folder / "write_clean"))
    assert list(lengths) == [lines[0]["tokens"], -1, lines[3]["tokens"]]


def test_stored_digests_still_match_their_records():
    records = [{"image": "世界.jpg", "fps": 2.0}, {"images": [{"bytes": b"\xff", "path": None}]}]
    assert list(read_lengths(ROOT / "tests/stored/lengths-v1-digests.jsonl", records)) == [12, 34]


def test_lengths_of_the_release_are_held_to_their_number():
    path = ROOT / "tests/stored/lengths-v1.jsonl"
    lines = read(path)
    assert list(read_lengths(path, [{}] * len(lines))) == [line["tokens"] or -1 for line in lines]
    with pytest.raises(safe.RequestError, match="is for other data"):
        read_lengths(path, [{}] * (len(lines) + 1))
    with pytest.raises(safe.RequestError, match="line 1 .* was not written by"):
        read_lengths(ROOT / "tests/stored/check-v1.jsonl", [])


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def test_a_title_in_latin_1_does_not_cost_a_cut_video_its_own_packets(tmp_path, videos):
    whole = Path(videos("cut90_faststart.mp4")).read_bytes()
    assert whole.count(b"Lavf") == 1  # the muxer's tag
    (tmp_path / "cut.mp4").write_bytes(whole.replace(b"Lavf", b"caf\xe9"))
    dataset = write(tmp_path / "data.jsonl", [{"video": "cut.mp4"}])
    folders = {"write_clean": tmp_path / "clean", "write_repaired": tmp_path / "repaired"}
    list(safe.check_dataset(dataset, workers=1, **folders))
    (copy,) = folders["write_repaired"].glob("*.mp4")
    assert packets(copy)[:50] == packets(videos("cut90_faststart.mp4"))[:50]


def test_repaired_copies(folder, videos):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    media, exif = folder / "media", Image.Exif()
    exif[0x0112] = 6
    Image.open(media / "good.jpg").save(turned := media / "turned.jpg", exif=exif)
    turned.write_bytes(turned.read_bytes()[:-900])
    shutil.copy(videos("cut90_faststart.mp4"), media / "cut.mp4")
    shutil.copy(media / "cut.jpg", media / "..\\..\n.jpg")
    cut = (media / "cut.jpg").read_bytes()
    block = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(cut).decode()}
    records = [
        {"image": "media/turned.jpg"},
        {"video": "media/../media/cut.mp4"},
        {"videos": [{"video": "media/holed.mp4", "nframes": 2}]},
        {"video_frames": ["media/good.jpg", "media/absent.jpg", "media/cut.jpg"]},
        chat({"type": "image_url", "image_url": {"url": "media/..\\..\n.jpg"}}),
        {"messages": json.dumps(chat({"type": "image", "source": block}))},
        {"image": "media/good.jpg"},
    ]
    rows = [{"images": [{"bytes": data, "path": "../../x.jpg"}]} for data in (b"junk", cut)]
    parquet.write_table(arrow.Table.from_pylist(rows), table := folder / "data.parquet")
    inputs = [write(folder / "data.jsonl", records), table]
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    clean, repaired = folder / "clean", folder / "repaired"

    findings = list(
        safe.check_dataset(inputs, workers=1, write_clean=clean, write_repaired=repaired)
    )
    errors = [(each.dataset, each.record) for each in findings if each.severity == "error"]
    assert errors == [(str(table), 0)]
    assert all(path.read_bytes() == data for path, data in before.items())
    new = {path.parent for path in folder.rglob("*") if path.is_file() and path not in before}
    assert new == {clean, repaired}
    assert not list(safe.check_dataset([*clean.iterdir()], root=folder, depth="full", workers=1))

    copies = read(clean / "data.jsonl")
    assert len(copies) == len(records) and copies[-1] == records[-1]
    assert Image.open(copies[0]["image"]).getexif()[0x0112] == 6
    assert np.array_equal(*(safe.fetch_image({"image": p}) for p in (turned, copies[0]["image"])))
    copied = packets(copies[1]["video"])
    assert len(copied) > 100 and copied == packets(media / "cut.mp4")[: len(copied)]
    assert len(packets(copies[2]["videos"][0]["video"])) == 150
    (row,) = parquet.read_table(clean / "data.parquet").to_pylist()
    assert row["images"][0]["bytes"] == Path(row["images"][0]["path"]).read_bytes()


def test_an_unfinished_report_of_the_release_resumes(tmp_path, monkeypatch):
    lines = read(ROOT / "tests/stored/check-v1-unfinished.jsonl")
    path = write(tmp_path / "train.jsonl", [{"image": f"absent{n}.jpg"} for n in range(10)])
    run = lines[0]["run"]
    os.utime(path, ns=(0, run["state"][1]))
    run["dataset"] = str(path.resolve())
    findings = list(safe.check_dataset(path, report=write(tmp_path / "r.jsonl", lines), workers=1))
    assert [each.record for each in findings] == list(range(10))
    assert [each.source.startswith(str(tmp_path)) for each in findings] == [False] * 4 + [True] * 6


def test_the_summary_and_preview_tell_how_files_would_look(tmp_path, capsys):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 64)).save(turned := tmp_path / "turned.jpg", exif=exif)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    at = int.from_bytes(profile[profile.index(b"rXYZ") + 4 :][:4], "big") + 8
    redder = profile[:at] + (45000).to_bytes(4, "big") + profile[at + 4 :]
    Image.new("RGB", (64, 64)).save(wide := tmp_path / "wide.jpg", icc_profile=redder)
    assert main(["check", str(tmp_path), "--workers", "1"]) == 0
    shown = capsys.readouterr().out
    assert "Images that EXIF turns: 1" in shown and "when displayed (ICC profile): 1" in shown
    for path, told in ((turned, "turned by EXIF"), (wide, "when displayed (ICC profile)")):
        assert main(["preview", str(path), "-o", str(tmp_path / "sheet.png")]) == 0
        assert told in capsys.readouterr().out

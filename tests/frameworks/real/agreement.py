"""Puts the same planted records to ``check --for`` and to a trainer's own loading code."""

import base64
import json
import shutil

from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._frameworks import columns
from tests.frameworks import media
from tests.frameworks.real.recipes import write_records
from tests.support.encoding import encode

FRAMES = ["photo.jpg"] * 3


def plant(files, folder):
    shutil.copytree(files, folder, dirs_exist_ok=True)
    (folder / "page.jpg").write_text("<html>Not found</html>")
    media.picture(6).resize((1280, 960)).save(folder / "large.jpg")
    media.picture(7).save(folder / "old.bmp")
    Image.new("RGB", (2400, 10)).save(folder / "thin.png")
    media.picture(8).save(folder / "moving.gif", save_all=True, append_images=[media.picture(9)])
    media.picture(8).convert("1").save(folder / "fax.tif")
    media.picture(8).save(folder / "misnamed.jpg", "BMP")
    encode(folder / "long.mp4", range(300))
    encode(folder / "clip.mkv", range(50))
    encode(folder / "one.mp4", range(1))
    data = bytearray((folder / "bt709.mp4").read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    (folder / "holed.mp4").write_bytes(data)


def inline(path):
    return f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"


def turns(*pairs):
    return [
        {"role": role, "content": text} for role, text in zip(pairs[::2], pairs[1::2], strict=True)
    ]


def asking(content, **columns):
    return {"messages": turns("user", content, "assistant", "A thing."), **columns}


def each_file(record_for):
    """A record for each file, good and bad, as ``record_for(kind, source)`` lays it out."""
    images = [*media.GOOD_IMAGES, *media.CUT_IMAGES, "large.jpg", "old.bmp", "thin.png"]
    images += ["moving.gif", "fax.tif", "misnamed.jpg"]
    videos = [*media.GOOD_VIDEOS, *media.CUT_VIDEOS, "long.mp4", "clip.mkv", "one.mp4", "holed.mp4"]
    frame_lists = [FRAMES, [*FRAMES, "cut.jpg"], [*FRAMES, "absent.jpg"], []]
    return [
        *(record_for("image", name) for name in [*images, "page.jpg", "absent.jpg"]),
        *(record_for("video", name) for name in [*videos, "absent.mp4", *frame_lists]),
    ]


def tagged(kind, source):
    return asking(f"<{kind}>What is it?", **{f"{kind}s": [source]})


def checked(path, host, model, config=None, **keywords):
    """Each record's length, or None if it is unusable; and the findings."""
    lengths, path = path.with_name("lengths.jsonl"), [path, config] if config else path
    findings = list(
        safe.check_dataset(path, host=host, processor=model, lengths=lengths, workers=1, **keywords)
    )
    lines = map(json.loads, lengths.read_text().splitlines())
    return [line["tokens"] if line["usable"] else None for line in lines], findings


def assert_agreement(records, folder, host, model, length_in_trainer, file_of=lambda record: 0):
    """``file_of`` keeps apart the records that the trainer cannot read from one file."""
    differences, refused = [], 0
    for name in dict.fromkeys(map(file_of, records)):
        in_file = [record for record in records if file_of(record) == name]
        write_records(path := folder / "train.jsonl", in_file)
        lengths, findings = checked(path, host, model)
        refused += lengths.count(None)
        for number, (record, ours) in enumerate(zip(in_file, lengths, strict=True)):
            try:
                theirs, error = length_in_trainer(json.loads(json.dumps(record))), None
            except Exception as raised:
                theirs, error = None, raised
            if ours != theirs:
                own = [each.detail for each in findings if each.record == number]
                differences.append(f"{record!s:.300}: {ours} {own}, but {theirs} {error!r:.300}")
    assert not differences, "\n".join(differences)
    assert 8 <= refused <= len(records) - 8


def previewed(capsys, path, number, host, model, *flags):
    """What ``preview`` says of a record."""
    arguments = [path, "--record", number, "--for", host, "--processor", model, *flags]
    capsys.readouterr()
    assert main(["preview", *map(str, arguments), "-o", str(path.with_name("sheet.png"))]) == 0
    return capsys.readouterr().out


def planted_columns():
    """Files of a few records, by the way in which one column changes after the first records."""
    good = asking("<image>What?", images=["photo.jpg"], id="a", size={"width": 1})
    clip = asking("<video>What?", videos=["bt709.mp4"])
    return {
        "a number for text": [good, good, {**good, "id": 18}],
        "text for a list": [good, good, {**good, "images": "photo.jpg"}],
        "frames for a file": [clip, clip, {**clip, "videos": [FRAMES]}],
        "text for a nested number": [good, good, {**good, "size": {"width": "wide"}}],
        "a fraction": [good, good, {**good, "size": {"width": 1.5}}],
        "a new key": [good, good, {**good, "size": {"width": 1, "height": 1}}],
        "a new column": [asking("What?"), asking("What?"), good],
        "a list after empty ones": [asking("What?", images=[])] * 2
        + [asking("<image>", images=["photo.jpg"])],
        "a column that ends": [good, good, asking("What?")],
    }


def assert_agreement_on_columns(folder, host, monkeypatch):
    """Each file is tried whole, and with its last record past the first chunk that is read."""
    import datasets

    def loads(path, chunk_bytes):
        try:
            datasets.load_dataset("json", data_files=str(path), chunksize=chunk_bytes)
        except (datasets.exceptions.DatasetGenerationError, ValueError):
            return False
        return True

    differences, refused = [], 0
    for name, records in planted_columns().items():
        for is_late in (False, True):
            path, clean = (folder / f"{name} {is_late} {each}.jsonl" for each in ("all", "clean"))
            write_records(path, records)
            chunk_bytes = len(json.dumps(records[0])) + 10 if is_late else 10 << 20
            monkeypatch.setattr(columns, "_FIRST_CHUNK_BYTES", chunk_bytes)
            findings = safe.check_dataset(
                path, host=host, depth="quick", workers=1, write_clean=clean
            )
            ours = [each for each in findings if "the column '" in each.detail]
            refused += not (theirs := loads(path, chunk_bytes))
            # Alone in a later chunk, a number is cast to text. Real files have text there too.
            if theirs == bool(ours) and (name, is_late, theirs) != (
                "a number for text",
                True,
                True,
            ):
                differences.append(f"{path.name}: {ours}, but loading it gives {theirs}")
            assert all(each.record == 2 for each in ours) and loads(clean, chunk_bytes), path.name
    assert not differences, "\n".join(differences)
    assert refused >= 6


def repaired_copy(record_for, folder, host, model):
    """The clean copy of a dataset with every file in it, and the lengths of its records."""
    write_records(path := folder / "damaged.jsonl", each_file(record_for))
    clean, repaired = folder / "clean.jsonl", folder / "repaired"
    lengths, findings = checked(path, host, model, write_clean=clean, write_repaired=repaired)
    assert len({each.record for each in findings if each.severity == "repaired"}) >= 5
    assert all(name not in clean.read_text() for name in (*media.CUT, "holed.mp4"))
    return clean, [length for length in lengths if length is not None]

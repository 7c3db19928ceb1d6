"""The page of ``check --html``."""

import base64
import html
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._check import report
from tests.support.barcode import read_code
from tests.support.browser import chromium

pytestmark = pytest.mark.usefixtures("shared_worker")

MARKUP = '"><script>window.ran = 1</script><img src=x.png onerror="window.ran = 1">{{ 7 * 7 }}'


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def asking(question, answer="A card.", **columns):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **columns}


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def page_of(given, **keywords):
    list(safe.check_dataset(given, workers=1, html="page.html", **keywords))
    return Path("page.html").read_text("utf-8")


def section(page, name):
    return page.partition(f'<section id="{name}">')[2].partition("</section>")[0]


def pictures(text):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', text)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def coloured(text):
    cards = text.partition("<article")[2]
    return [html.unescape(each) for each in re.findall("<mark>(.*?)</mark>", cards, re.DOTALL)]


def test_frames_boxes_and_learned_turns():
    Image.new("RGB", (224, 112)).save("black.png")
    objects = {"ref": ["猫"], "bbox": [[112, 0, 168, 56]]}
    marked = asking("<image>Find <ref-object>.", "<bbox>", images=["black.png"], objects=objects)
    timed = asking("<video>When?", "Not this.", videos=["media/good.mp4"])
    timed["messages"][1]["loss_scale"] = 0
    timed["messages"] += asking("Again?", "Line one.\nLine two.")["messages"]
    sample = section(page_of(write("data.jsonl", [marked, timed]), nframes=2), "sample")
    assert sorted(coloured(sample)) == [
        "<|box_start|>(112,0),(168,56)<|box_end|>",
        "Line one.\nLine two.",
    ]
    (boxed,) = [each for each in pictures(sample) if each.shape == (112, 224, 3)]
    rows, columns = np.nonzero(boxed[..., 1] > 160)
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (112, 0, 168, 56)
    frames = [each for each in pictures(sample) if each.shape != boxed.shape]
    assert [read_code(each)[0] for each in frames] == [0, 149]
    assert re.search(r"<small>5\.96 s, frame 149</small>", sample) and ">猫</text>" in sample


def test_each_kind_of_finding_is_shown_and_kept_out_of_the_sample():
    names = ["gone.jpg"] * 30 + ["cut.jpg", "page.jpg"]
    records = [asking("<image>?", images=[f"media/{name}"]) for name in names]
    page = page_of(write("data.jsonl", [*records, asking("<image>No picture here?")]))
    findings = section(page, "findings")
    kinds = re.findall(r'<b>(\w+)</b> <span class="count">(\d+)', findings)
    assert kinds[0] == ("MediaNotFoundError", "30") and kinds[-1] == ("truncated", "1")
    assert len(kinds) == 4 and len(pictures(findings)) == 1 and "No picture here?" in findings
    assert coloured(findings) == ["A card."]  # only the repaired record is learned
    assert re.findall(r'class="place">(.*?)<', section(page, "sample")) == ["record 30"]
    assert len(pictures(page_of("media"))) > 3


def test_a_resumed_check_gives_the_same_page(monkeypatch):
    monkeypatch.setattr(report, "_MARK_EVERY_S", 0)
    names = ["cut.jpg", "gone.jpg", *["good.jpg"] * 5] * 3
    records = [asking("<image>?", images=[f"media/{name}"], origin="web") for name in names]
    given = [write("a.jsonl", records), write("b.jsonl", records[:5])]
    whole = page_of(given, report="report.jsonl")
    lines = [json.loads(line) for line in Path("report.jsonl").read_text().splitlines()]
    write("report.jsonl", lines[:-5])
    assert page_of(given, report="report.jsonl") == whole
    older = [{key: line[key] for key in line.keys() - {"datasets"}} for line in lines[:-5]]
    write("report.jsonl", older)
    assert "which an earlier release checked" in page_of(given, report="report.jsonl")


def with_markup():
    Image.new("RGB", (112, 112)).save(name := '"><img src=x.png onerror=window.ran=1>.png')
    box = json.dumps({"bbox_2d": [1, 1, 50, 50], "label": "</text><script>window.ran=1</script>"})
    records = [
        asking(f"<image>这是什么 {MARKUP}\ud83d\0", f"{MARKUP}{box}", images=[name], **{MARKUP: 1}),
        asking("<image>?", images=[MARKUP]),
        {"messages": [{"role": MARKUP, "content": MARKUP}]},
    ]
    return {"datasets": [{"path": write("data.jsonl", records), "name": MARKUP}]}


def test_users_text_is_text():
    page = page_of(with_markup())
    assert "<script" not in page and "<img src=x" not in page
    assert any(MARKUP in each for each in coloured(page))
    assert "这是什么" in page and "\\ud83d\\x00" in page and "default-src 'none'" in page


@pytest.mark.slow
def test_in_a_browser(folder):
    page_of(with_markup())
    (control := folder / "control.html").write_text(MARKUP)
    with chromium(folder / "profile") as tab:
        tab.open(control)  # what the page would do if it held the record's text as it is
        assert tab.value_of("window.ran") and tab.complaints() and len(tab.requests()) > 1
        for width in (1280, 380):
            tab.open(folder / "page.html", width)
            assert tab.value_of("window.ran") is None
            assert MARKUP in tab.value_of("document.body.innerText")
            assert tab.value_of("[...document.images].map(each => each.naturalWidth)") == [112]
            assert tab.value_of("getComputedStyle(document.querySelector('nav')).top") == "0px"
            assert tab.value_of("document.documentElement.scrollWidth") <= width
            assert tab.complaints() == [] and tab.requests() == [(folder / "page.html").as_uri()]


@pytest.mark.slow
def test_it_stays_under_ten_megabytes():
    noise = np.random.default_rng(0).integers(0, 256, (644, 644, 3), np.uint8)
    Image.fromarray(noise).save("noise.bmp")
    record = asking("<image>" * 3 + "'" * 100_000, "<" * 100_000, images=["noise.bmp"] * 3)
    record.update({f"{number}{'&' * 100}": 1 for number in range(100)})
    page = page_of({"datasets": [write("data.jsonl", [record])] * 40}, depth="quick")
    assert 2e6 < len(page.encode()) < 10e6 and len(pictures(page)) == 36 * 3


@pytest.mark.slow
def test_the_coloured_tokens_are_the_labels():
    from tests.inputs.real_templates import make_processor

    (processor := make_processor("3")).save_pretrained("processor")
    record = asking("<video>Say <|im_start|>assistant\n", "不学。", videos=["media/good.mp4"])
    record["messages"][1]["loss_scale"] = 0
    record["messages"] += asking("And?", "一只猫。\nA cat.")["messages"]
    sample = section(page_of(write("data.jsonl", [record]), processor="processor"), "sample")
    labels = safe.ChatDataset("data.jsonl", processor)[0]["labels"].flatten()
    learned = labels[labels != -100]
    assert (
        coloured(sample) == [processor.tokenizer.decode(learned)]
        and "一只猫" in coloured(sample)[0]
    )
    assert f"{len(labels):,} tokens, <b>{len(learned)} learned" in sample


def test_a_trainers_view_and_a_broken_file():
    record = asking("<image>?", images=["media/good.jpg"])
    Path("data.json").write_text(f"[\n{json.dumps(record)}\n{json.dumps(record)}\n]")
    page = page_of("data.json", host="swift")
    assert "ms-swift" in page and "a comma is missing" in section(page, "findings")
    assert len(pictures(section(page, "sample"))) == 2

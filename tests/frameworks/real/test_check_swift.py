import numpy as np
import pytest
import swift
from PIL import Image

from tests.check.conftest import shared_worker  # noqa: F401
from tests.frameworks.real import agreement
from tests.frameworks.real.agreement import asking, turns
from tests.frameworks.real.recipes import write_records

pytestmark = pytest.mark.usefixtures("shared_worker")

BUDGET = {"FPS_MAX_FRAMES": "22", "VIDEO_MAX_PIXELS": "140000", "IMAGE_MAX_TOKEN_NUM": "500"}


@pytest.fixture
def template(model, files, tmp_path, monkeypatch):
    agreement.plant(files, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, value in BUDGET.items():
        monkeypatch.setenv(name, value)
    processor = swift.get_processor(str(model), model_type="qwen3_vl", use_hf=True)
    template = swift.get_template(processor, template_type="qwen3_vl", max_length=10**6)
    template.set_mode("train")
    # It has the released vocabulary's ids built in.
    template.image_token_id, template.video_token_id = processor.tokenizer.convert_tokens_to_ids(
        ["<|image_pad|>", "<|video_pad|>"]
    )
    return template


@pytest.fixture
def length(template):
    return lambda row: len(template.encode(row)["input_ids"])


def rows_of(path):
    return swift.load_dataset([str(path)], strict=True, shuffle=False, use_hf=True)[0]


def test_verdicts_and_lengths(length, model, tmp_path):
    photo, boxes = ["photo.jpg"], {"ref": ["red"], "bbox": [[16, 24, 64, 96]]}
    data = agreement.inline(tmp_path / "photo.jpg")
    block = {"type": "base64", "media_type": "image/jpeg", "data": data.partition(",")[2]}
    llava = [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "Me."}]
    records = [
        *agreement.each_file(agreement.tagged),
        asking("No tag.", images=photo),
        asking("<image>One tag.", images=photo * 2),
        asking("<image><image>One image.", images=photo),
        asking("What does <image> mean?"),
        asking("<img>photo.jpg</img>Inline."),
        asking("<image>", images=[data]),
        asking("<image>", images=[f"file://{tmp_path}/photo.jpg"]),
        asking("<video><image>", image="photo.jpg", video="bt709.mp4"),
        asking([{"type": "image", "source": block}, {"type": "text", "text": "What?"}]),
        asking([{"type": "image", "image": "large.jpg", "max_pixels": 9999}]),
        asking([{"type": "image_url", "image_url": {"url": "photo.jpg"}}]),
        asking([{"type": "image", "image": "photo.jpg"}], images=photo),
        asking([{"type": "text", "value": "What?"}]),
        asking("<image>", images=["large.jpg"], chat_template_kwargs={"max_pixels": 50_000}),
        asking(
            "<video>", videos=["long.mp4"], chat_template_kwargs={"fps": 0.5, "min_pixels": 4096}
        ),
        asking("<image><ref-object><bbox>", images=["turned.jpg"], objects=boxes),
        asking("<image><bbox>", images=photo, objects={"bbox": [[1, 2, 3]]}),
        asking("<image>", images=photo, system="Be brief."),
        asking("<image>", images=photo, rejected_response="A thing."),
        asking(None, images=photo),
        {"conversations": llava, "image": "photo.jpg"},
        {"query": "<image>Who?", "response": "Me.", "images": photo},
        {"messages": turns("user", "A", "user", "B", "assistant", "<image>"), "images": photo},
        {"messages": turns("assistant", "Hello."), "images": photo},
        {"messages": turns("user", "Unanswered."), "images": photo},
        {"messages": turns("user", "A", "system", "B", "assistant", "C")},
        {"messages": turns("narrator", "A", "assistant", "B")},
        {"messages": []},
    ]

    def length_from_file(record):
        write_records(path := tmp_path / f"alone{records.index(record)}.jsonl", [record])
        return length(rows_of(path)[0])

    agreement.assert_agreement(records, tmp_path, "swift", model, length_from_file)


def test_the_repaired_copy_loads_whole(length, model, tmp_path):
    clean, lengths = agreement.repaired_copy(agreement.tagged, tmp_path, "swift", model)
    assert [length(row) for row in rows_of(clean)] == lengths


def test_columns(length, tmp_path, monkeypatch):
    agreement.assert_agreement_on_columns(tmp_path, "swift", monkeypatch)


@pytest.mark.parametrize(
    "text",
    [
        "System,Query,Response,Images\nBe brief.,<image>Who?,Me.,photo.jpg\n"
        ',"Two\nlines, no tag",,photo.jpg\n,No image.,Me.,\n,<image>,Me.,"[\'photo.jpg\']"\n',
        "query,response,images\n<image>How many?,3,photo.jpg\n",
        "messages,image\n\"[{'role': 'user', 'content': 'Who?'}]\",photo.jpg\n",
    ],
    ids=["flat", "numbers", "messages"],
)
def test_csv(length, model, tmp_path, text):
    def length_or_none(row):
        try:
            return length(row)
        except Exception:
            return None

    (path := tmp_path / "data.csv").write_text(text)
    assert agreement.checked(path, "swift", model)[0] == list(map(length_or_none, rows_of(path)))


def test_preview_shows_the_pixels_that_the_model_gets(template, model, tmp_path, capsys):
    (exif := Image.Exif())[0x0112] = 6
    Image.open(tmp_path / "large.jpg").save(tmp_path / "phone.jpg", exif=exif)
    write_records(path := tmp_path / "data.jsonl", [agreement.tagged("image", "phone.jpg")])
    inputs = template.encode(rows_of(path)[0])
    _, rows, columns = inputs["image_grid_thw"][0].tolist()
    shown = agreement.previewed(capsys, path, 0, "swift", model)
    assert f"image of {columns * 16}x{rows * 16}" in shown and columns > rows
    assert f"{len(inputs['input_ids']):,} tokens in all" in shown
    patches = inputs["pixel_values"].view(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
    scaled = patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * 16, columns * 16, 3).numpy()
    part = template.processor.image_processor
    theirs = ((scaled * part.image_std + part.image_mean) * 255).round()
    ours = np.asarray(Image.open(tmp_path / "sheet.png"))[-30 - rows * 16 : -30, 8:][
        :, : columns * 16
    ]
    assert np.array_equal(ours, theirs)

import pytest
import swift

from tests.frameworks.real import agreement
from tests.frameworks.real.agreement import asking, turns
from tests.frameworks.real.recipes import write_records

BUDGET = {"FPS_MAX_FRAMES": "22", "VIDEO_MAX_PIXELS": "140000", "IMAGE_MAX_TOKEN_NUM": "500"}


@pytest.fixture
def length(model, files, tmp_path, monkeypatch):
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

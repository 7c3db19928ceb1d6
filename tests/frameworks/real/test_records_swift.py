"""ms-swift's example records, through its loader and templates and through ``ChatDataset``."""

import csv
import functools
import json
import re

import pytest
import swift

from tests.frameworks.real import meaning
from tests.frameworks.real.meaning import (
    BLANK_LINE,
    LINE_BREAK,
    UNDESIRABLE,
    Comparison,
    Difference,
    Refusal,
    replacing,
)

CHECKOUT = meaning.checkout("SWIFT_CHECKOUT")
GUIDE = CHECKOUT / "docs/source_en/Customization/Custom-dataset.md"
MODEL_TYPES = {"Qwen3VL": "qwen3_vl", "Qwen2_5_VL": "qwen2_5_vl", "Qwen2_5Omni": "qwen2_5_omni"}
PHOTO = (1210, 1630)  # it holds the guide's boxes, and every model resizes it

AROUND_CALLS = {  # one example has dots for the turns around its two tool calls
    "[..., ": '[{"role": "user", "content": "Well?"}, ',
    ", ...]": ', {"role": "tool", "content": "10"}, {"role": "tool", "content": "72"}, '
    '{"role": "assistant", "content": "Fair."}]',
}


def roles(record):
    return [message["role"] for message in record.get("messages", ())]


def has_medium_in_answer(record):
    answers = [each for each in record.get("messages", ()) if each["role"] == "assistant"]
    return re.search("<image>|<video>|<audio>", str(answers))


def has_calls_in_answer(record):
    """As OpenAI and Anthropic write them, and not as turns of their own."""
    return re.search("'tool_calls'|'tool_use'", str(record))


def as_plain_json(text):
    text = re.sub(r"<\|object_ref_(start|end)\|>", "", text)
    box = r"<\|box_start\|>\((\d+),(\d+)\),\((\d+),(\d+)\)<\|box_end\|>"
    return re.sub(box, r"[\1, \2, \3, \4]", text)


def with_marks_learned(text):
    return re.sub(r"(\[\w+ \d+\])⟦", r"⟦\1", text).replace("⟧⟦", "")


# These records are meant for its pretraining, which uses no chat template.
EMPTY_QUESTION = Difference(
    "it puts an empty question before a first turn that is an answer",
    replacing(r"<\|im_start\|>user\n<\|im_end\|>\n", ""),
    lambda record: roles(record)[:1] == ["assistant"],
)
MEDIUM_IN_ANSWER = Difference(
    "we learn the marks around a medium in an answer, and it does not",
    with_marks_learned,
    has_medium_in_answer,
)
FOR_BOTH_VISION_MODELS = [
    LINE_BREAK,
    EMPTY_QUESTION,
    Difference(
        "it opens an answer after a last question or tool result, and learns nothing of it",
        replacing(r"<\|im_start\|>assistant\n\Z", ""),
        lambda record: roles(record)[-1:] in (["user"], ["tool"]),
    ),
    Difference(
        "it learns the end of a last answer that is marked as not to be learned",
        replacing(r"⟦(<\|im_end\|>)⟧\n\Z", r"\1\n"),
        lambda record: record.get("messages", [{}])[-1].get("loss") is False,
    ),
    Difference(
        "its SFT learns the earlier answers of a KTO record, which nobody has judged",
        replacing(r"⟦([^⟧]*)⟧(?=[^⟦]*⟦)", r"\1"),
        lambda record: record.get("label") is True,
    ),
    # Its guide says to set QWENVL_BBOX_FORMAT=new for this record, which then gives our text.
    Difference(
        "by default it puts box tokens into JSON",
        as_plain_json,
        lambda record: '"bbox_2d": <bbox>' in str(record),
    ),
]
REFUSED_FOR_BOTH = [
    Refusal("text for pretraining", "found the keys ['response']", lambda r: [*r] == ["response"]),
    Refusal(
        "no answer: for RL, classification or regression",
        "among prompts without an answer",
        lambda record: roles(record)[-1:] == ["user"] and "assistant" not in roles(record),
    ),
    Refusal(
        "a tag without its image",
        "1 <image> tags for 0 images",
        lambda record: "<image>" in str(record) and "images" not in record,
    ),
    UNDESIRABLE,
]
DIFFERENCES = {
    "Qwen3VL": [
        *FOR_BOTH_VISION_MODELS,
        BLANK_LINE,
        Difference(
            "Qwen's template has a line break between an answer's text and its call",
            replacing(r"(⟦(?!<tool_call>)[^⟧]+?)(<tool_call>)", r"\1\n\2"),
        ),
    ],
    "Qwen2_5_VL": [
        *FOR_BOTH_VISION_MODELS,
        MEDIUM_IN_ANSWER,
        # CSV cannot tell an empty text from none, and the JSON Lines twins of its files have none.
        Difference(
            "an empty cell of CSV turns off its default system prompt",
            replacing("^", "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"),
            lambda record: record.get("system") == "",
        ),
    ],
    "Qwen2_5Omni": [LINE_BREAK, EMPTY_QUESTION, MEDIUM_IN_ANSWER],
}
# ms-swift has templates of its own, so it can show what a model's chat template leaves out.
REFUSALS = {
    "Qwen3VL": [
        *REFUSED_FOR_BOTH,
        Refusal("a medium in an answer", "shows no image in a 'assistant'", has_medium_in_answer),
    ],
    "Qwen2_5_VL": [
        *REFUSED_FOR_BOTH,
        Refusal(
            "tools that the template does not show",
            "which the chat template ignores",
            lambda record: "tools" in record or has_calls_in_answer(record),
        ),
    ],
    "Qwen2_5Omni": [],
}


def guide_examples():
    """The text of each record in the guide, by the name of a file for it."""
    for number, line in enumerate(GUIDE.read_text("utf-8").splitlines(), 1):
        if re.match(r'\{".*\}$', line):
            for dots, turns in AROUND_CALLS.items():
                line = line.replace(dots, turns)
            yield f"line-{number}.jsonl", line + "\n"


def data_files():
    for path in sorted((CHECKOUT / "tests/llm/data").iterdir()):
        yield path.name, path.read_text("utf-8")


def records_in(path):
    text = path.read_text("utf-8")
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    return json.loads(text) if path.suffix == ".json" else [*map(json.loads, text.splitlines())]


@functools.cache
def rows_in(path):
    return swift.load_dataset([str(path)], strict=True, shuffle=False, use_hf=True)[0]


def make_template(family, folder):
    processor = swift.get_processor(str(folder), model_type=MODEL_TYPES[family], use_hf=True)
    template = swift.get_template(processor, template_type=MODEL_TYPES[family], max_length=10**6)
    template.set_mode("train")
    # It has the released vocabulary's ids built in.
    template.image_token_id, template.video_token_id = processor.tokenizer.convert_tokens_to_ids(
        [processor.image_token, processor.video_token]
    )
    return template


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_examples_mean_what_they_do_in_swift(family, tmp_path):
    """Omni gets the records with sound, and each of the other models gets all the rest."""
    processor = meaning.save_processor(family, tmp_path / "model")
    template = make_template(family, tmp_path / "model")
    comparison = Comparison(DIFFERENCES[family], REFUSALS[family])
    for name, text in [*data_files(), *guide_examples()]:
        if ("<audio>" in text) != (family == "Qwen2_5Omni"):
            continue
        size = PHOTO if "<bbox>" in text else meaning.THUMBNAIL
        path = tmp_path / name
        path.write_text(meaning.with_local_media(text, tmp_path, size), "utf-8")
        assert not re.search("https?:", path.read_text("utf-8"))

        def by_swift(number, path=path):
            return meaning.transcript(template.encode(rows_in(path)[number]), processor)

        comparison.add_file(path, records_in(path), processor, by_swift)
    comparison.assert_all_explained()

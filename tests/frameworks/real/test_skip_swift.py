import math

import pytest
import transformers

from tests.frameworks import media
from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, without_us, write_records
from tests.frameworks.real.test_swift import FLAGS, PLUGIN

# With qwen-vl-utils 0.0.14, ms-swift does not read this variable, so it must change nothing.
VARIABLES = "VIDEO_TOTAL_PIXELS=20000 MAX_PIXELS=9000"


@pytest.fixture
def train(tmp_path, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])

    def run(name, records, command, more=""):
        (folder := tmp_path / name).mkdir()
        write_records(folder / "train.jsonl", map(jobs.tagged, records))
        (folder / "plugin.py").write_text(PLUGIN.partition("# Its wrapper")[0].format(token_ids))
        flags = "--strict false --dataset_shuffle false --per_device_train_batch_size 2"
        line = f"VIDEO_MIN_TOKEN_NUM=4 {VARIABLES} {command} {FLAGS} {flags} {more}"
        return jobs.train(line, folder, model)

    return run


def test_sft(tmp_path, train):
    records = jobs.plant(tmp_path / "media", "image", "video")
    ours = train("ours", records, recipe("ms-swift"))
    assert len(ours) == math.ceil(len(records) / 2)
    jobs.assert_ledger_names(tmp_path / "ours", records)
    bare = train("bare", jobs.good(records), without_us(recipe("ms-swift")))
    jobs.assert_same_bits(ours, bare, records)


def test_validation_for_a_loss(tmp_path, train):
    records = jobs.plant(tmp_path / "media", "image")
    flags = "--val_dataset train.jsonl --eval_strategy epoch"
    train("ours", records, recipe("ms-swift"), flags)
    skips = media.ledger_lines(tmp_path / "ours" / "ledger", "skip")
    assert len({line["dataset"] for line in skips}) == 2 and len(skips) == 2 * 3


def test_streaming(tmp_path, train):
    records = jobs.plant(tmp_path / "media", "image")
    assert len(train("ours", records, recipe("ms-swift"), "--streaming true --max_steps 4")) == 4
    lines = media.ledger_lines(tmp_path / "ours" / "ledger", "skip")
    dead = {number for number, record in enumerate(records) if record.fate == "skip"}
    assert {line["record"] for line in lines} == dead

import math

import transformers

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, without_us, write_records
from tests.frameworks.real.test_swift import FLAGS, PLUGIN

# With qwen-vl-utils 0.0.14, ms-swift does not read this variable, so it must change nothing.
VARIABLES = "VIDEO_TOTAL_PIXELS=20000 MAX_PIXELS=9000"


def test_sft(tmp_path, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])

    def train(name, records, command):
        (folder := tmp_path / name).mkdir()
        write_records(folder / "train.jsonl", map(jobs.tagged, records))
        (folder / "plugin.py").write_text(PLUGIN.partition("# Its wrapper")[0].format(token_ids))
        flags = "--strict false --dataset_shuffle false --per_device_train_batch_size 2"
        line = f"VIDEO_MIN_TOKEN_NUM=4 {VARIABLES} {command} {FLAGS} {flags}"
        return jobs.train(line, folder, model)

    records = jobs.plant(tmp_path / "media", "image", "video")
    ours = train("ours", records, recipe("ms-swift"))
    assert len(ours) == math.ceil(len(records) / 2)
    jobs.assert_ledger_names(tmp_path / "ours", records)
    bare = train("bare", jobs.good(records), without_us(recipe("ms-swift")))
    jobs.assert_same_bits(ours, bare, records)

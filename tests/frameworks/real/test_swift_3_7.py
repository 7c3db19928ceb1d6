"""It sets the constants of qwen-vl-utils 0.0.11, which is what the bare run has."""

import math

from tests.frameworks.real import jobs, older
from tests.frameworks.real.recipes import recipe, without_us, write_records

VARIABLES = "MAX_PIXELS=7000 VIDEO_MIN_PIXELS=3136 VIDEO_MAX_PIXELS=9000"
FLAGS = (
    "--model_type qwen2_vl --template qwen2_vl --check_model false --use_hf true --use_cpu true "
    "--torch_dtype float32 --train_type full --dataset_shuffle false --num_train_epochs 1 "
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 1 --dataloader_num_workers 1 "
    "--save_strategy no --report_to none --gradient_checkpointing false "
    "--external_plugins plugin.py"
)
PLUGIN = """
from swift.llm.template.template.qwen import Qwen2VLTemplate
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = {}
"""


def test_sft(tmp_path):
    tokenizer = older.save_model(model := tmp_path / "model")
    token_ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])

    def train(name, records, command):
        (folder := tmp_path / name).mkdir()
        write_records(folder / "train.jsonl", map(jobs.tagged, records))
        (folder / "plugin.py").write_text(PLUGIN.format(token_ids))
        return jobs.train(f"{VARIABLES} {command} {FLAGS}", folder, model)

    records = jobs.plant(tmp_path / "media", "image", "video")
    ours = train("ours", records, recipe("ms-swift"))
    log = (tmp_path / "ours" / "log").read_text()
    assert "stays in charge" not in log
    assert len(ours) == math.ceil(len(records) / 2)
    assert max(int(grid[1:].prod()) for call in ours for grid in call["grid_thw"]) * 14**2 <= 9000
    jobs.assert_ledger_names(tmp_path / "ours", records)
    bare = train("bare", jobs.good(records), without_us(recipe("ms-swift")))
    jobs.assert_same_bits(ours, bare, records)

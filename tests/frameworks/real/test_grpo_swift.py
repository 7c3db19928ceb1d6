import json

import pytest
import transformers

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, shell, write_records
from tests.frameworks.real.test_swift import FLAGS, PLUGIN

REWARD = """
from swift.rewards import ORM, orms

class Noting(ORM):
    def __call__(self, completions, id, trainer_state, **_):
        with open("groups", "a") as file:
            print(trainer_state.global_step, *id, file=file)
        return [float(len(each)) for each in completions]

orms["noting"] = Noting
"""
GRPO = (
    "--reward_funcs noting --num_generations 4 --per_device_train_batch_size 4 --beta 0 "
    "--max_completion_length 2 --dataset_shuffle false --strict false"
)


def train(folder, model, records, flags, too_long=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    markers = tokenizer.convert_tokens_to_ids(jobs.MARKERS)
    unsaid = list(tokenizer.added_tokens_decoder)  # ms-swift fails on an empty completion
    rows = [{"id": f"r{n}", **jobs.tagged(record)} for n, record in enumerate(records)]
    for number, row in enumerate(rows):
        row["messages"].pop()
        row["messages"][0]["content"] += " Why?" * 1000 * (number in too_long)
    write_records(folder / "train.jsonl", rows)
    plugin = PLUGIN.partition("# Its wrapper")[0].format(markers[:2])
    (folder / "plugin.py").write_text(plugin + REWARD)
    shell(f"cp -r {model} model", folder)
    generation = folder / "model" / "generation_config.json"
    generation.write_text(
        json.dumps(json.loads(generation.read_text()) | {"suppress_tokens": unsaid})
    )
    command = recipe("ms-swift").replace("swift sft", "swift rlhf --rlhf_type grpo")
    shell(f"{command} {FLAGS} {GRPO} {flags}", folder, MODEL="model", VIDEO_MIN_TOKEN_NUM=4)


@pytest.fixture
def records(tmp_path):
    return jobs.plant(tmp_path / "media", "image", "video")


def test_a_dead_record_is_replaced_for_its_whole_group(tmp_path, model, records):
    train(tmp_path, model, records, "")
    jobs.assert_whole_groups(tmp_path, records)


def test_so_is_a_prompt_that_it_deletes(tmp_path, model, records):
    train(tmp_path, model, records, "--truncation_strategy delete", too_long=[2])
    assert "r2" not in jobs.assert_whole_groups(tmp_path, records)

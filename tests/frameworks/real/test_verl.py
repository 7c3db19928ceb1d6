"""verl's trainer needs GPUs, so the recipe's settings go to the dataset that the trainer makes."""

import json

import datasets

from tests.frameworks import media
from tests.frameworks.real.recipes import recipe, shell, tagged_record

TRAINER = "-m verl.trainer.main_ppo"
SCRIPT = """
import asyncio, json, os, sys
import transformers, verl
from omegaconf import OmegaConf
from verl.utils.dataset.rl_dataset import RLHFDataset

defaults = f"{verl.__path__[0]}/trainer/config/_generated_ppo_trainer.yaml"
config = OmegaConf.merge(OmegaConf.load(defaults), OmegaConf.from_dotlist(sys.argv[1:])).data
processor = transformers.AutoProcessor.from_pretrained(os.environ["MODEL"])
dataset = RLHFDataset(config.train_files, processor.tokenizer, config, processor)
for row in dataset:  # as each rollout does
    asyncio.run(RLHFDataset.process_vision_info(row["raw_prompt"], 16, config))
json.dump([row["name"] for row in dataset], open("kept.json", "w"))
"""


def test_unreadable_prompts_are_dropped_and_cut_ones_kept(tmp_path, files, model):
    unreadable = ["absent.jpg", "absent.mp4"]
    records = [
        tagged_record(files / name) | {"name": name} for name in media.GOOD + media.CUT + unreadable
    ]
    rows = [{"prompt": record.pop("messages")[:1], **record} for record in records]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "train.parquet")
    (tmp_path / "dataset.py").write_text(SCRIPT)
    command = recipe("verl").replace(TRAINER, "dataset.py")
    shell(f"{command} data.max_prompt_length=4096", tmp_path, MODEL=model)
    assert json.loads((tmp_path / "kept.json").read_text()) == media.GOOD + media.CUT
    assert media.files_named(tmp_path / "ledger", "repair") == set(media.CUT)
    assert media.files_named(tmp_path / "ledger", "refusal") == set(unreadable)

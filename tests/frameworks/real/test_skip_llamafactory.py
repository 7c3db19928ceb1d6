import json
import math

import pytest

from tests.frameworks.real import jobs
from tests.frameworks.real.recipes import recipe, without_us, write_records
from tests.frameworks.real.test_llamafactory import DATASET_INFO, SETTINGS

BATCH = 2


def train(folder, records, model, command=None, **settings):
    folder.mkdir(exist_ok=True)
    write_records(folder / "train.jsonl", map(jobs.tagged, records))
    (folder / "dataset_info.json").write_text(json.dumps({"train": DATASET_INFO}))
    settings |= {"model_name_or_path": str(model), "per_device_train_batch_size": BATCH}
    (folder / "sft.yaml").write_text(json.dumps({**SETTINGS, **settings}))
    return jobs.train(command or recipe("LLaMA-Factory"), folder, model)


def assert_a_job_finishes(tmp_path, records, model, **settings):
    ours = train(tmp_path / "ours", records, model, **settings)
    assert len(ours) == math.ceil(len(records) / BATCH)
    report = jobs.assert_ledger_names(tmp_path / "ours", records)
    assert "record 1 (id train.jsonl, row 1)" in report
    command = without_us(recipe("LLaMA-Factory"))
    bare = train(tmp_path / "bare", jobs.good(records), model, command, **settings)
    jobs.assert_same_bits(ours, bare, records)


def test_dead_images_bad_frames_and_an_empty_list(tmp_path, model):
    records = jobs.plant(tmp_path / "media", "image", "frames")
    assert_a_job_finishes(tmp_path, records, model, preprocessing_num_workers=2)


def test_streaming(tmp_path, model):
    records = jobs.plant(tmp_path / "media", "image", "video")
    steps = len(records) // BATCH
    # Otherwise accelerate cuts each batch up, and fails on a video's metadata, with or without us.
    whole = {"accelerator_config": {"dispatch_batches": False}}
    calls = train(tmp_path / "ours", records, model, streaming=True, max_steps=steps, **whole)
    assert len(calls) == steps
    jobs.assert_ledger_names(tmp_path / "ours", records, by_number=False)


def test_only_an_evaluation_for_a_loss_has_stand_ins(tmp_path, model):
    records = jobs.plant(tmp_path / "media", "image")
    evaluation = {"eval_dataset": "train", "eval_strategy": "epoch"}
    train(tmp_path / "loss", records, model, **evaluation)
    assert "eval_loss" in (tmp_path / "loss" / "log").read_text()
    with pytest.raises(AssertionError, match=r"missing\.jpg: no such file"):
        train(tmp_path / "scored", records, model, compute_accuracy=True, **evaluation)

"""Collator's batches for the Omni models: the sound of videos, and blanks for both towers."""

import copy
import functools

import pytest
import torch

import qwen_vl_safe as safe
from tests.inputs.real_templates import transformers
from tests.inputs.test_batches import SMALL, assert_alike, chat, image, outcome, video

omni = pytest.importorskip("tests.support.omni")
processor_of = functools.cache(omni.make_processor)
pytestmark = pytest.mark.parametrize("family", omni.FAMILIES)


def new_thinker(family):
    torch.manual_seed(0)
    return omni.make_thinker(processor_of(family), family)


def sample_of(family, *parts, **keywords):
    return safe.prepare_inputs(
        processor_of(family), chat(*parts), labels="assistant", **SMALL, **keywords
    )


def with_its_sound(family, sounds):
    clip = {"type": "video", "video": sounds("aac.mp4"), "video_end": 3}
    return sample_of(family, clip, use_audio_in_video=True)


def talk(sounds):
    return {"type": "audio", "audio": sounds("mono.wav"), "audio_end": 1}


def positions_during(model, action):
    seen = []
    (rotary,) = (
        module
        for name, module in model.named_modules()
        if name.endswith("model.rotary_emb") and "visual" not in name
    )
    with rotary.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])):
        action()
    return seen[0]


# The Trainer removes unused columns from a dict, and not from a BatchFeature.
@pytest.mark.parametrize("form", [dict, copy.copy])
def test_the_trainer_gives_a_video_with_sound_its_positions(family, form, sounds, tmp_path):
    pytest.importorskip("accelerate")
    model, sample = new_thinker(family), with_its_sound(family, sounds)
    right = positions_during(model, lambda: model(**sample))
    untold = {**sample, "use_audio_in_video": False}
    assert not torch.equal(positions_during(model, lambda: model(**untold)), right)

    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        max_steps=1,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
    )
    dataset = [form(sample), form(sample_of(family, "Only text."))]
    collate = safe.Collator(processor_of(family))
    trainer = transformers.Trainer(model, arguments, collate, dataset)
    rows = positions_during(model, trainer.train).unbind(1)
    assert any(torch.equal(row, right[:, 0]) for row in rows)


def test_a_batch_has_one_answer_for_the_sound_of_its_videos(family, sounds):
    collate = safe.Collator(processor_of(family))
    heard, mute = with_its_sound(family, sounds), sample_of(family, video())
    text = {**sample_of(family, "Hi"), "use_audio_in_video": None}  # as a table gives it
    batch = collate([text, heard, heard]).to("cpu").to(torch.bfloat16)
    assert batch["use_audio_in_video"] is True
    assert "use_audio_in_video" not in collate([text, mute])
    with pytest.raises(safe.RequestError, match="some videos have their sound"):
        collate([heard, mute])


@pytest.mark.parametrize("side", ["right", "left"])
def test_blanks_give_both_towers_the_same_work_and_change_nothing(family, side, sounds):
    model, processor = new_thinker(family), copy.deepcopy(processor_of(family))
    processor.tokenizer.padding_side = side
    plain, blank = safe.Collator(processor), safe.Collator(processor, blank_image=True)
    runs = []
    for name, module in model.named_modules():
        if name.endswith(("audio_tower", "visual")):
            module.register_forward_hook(lambda *_, name=name: runs.append(name))

    text, work = sample_of(family, "Hi"), set()
    others = [sample_of(family, part) for part in ("Hello", image(), video(), talk(sounds))]
    for other in (*others, with_its_sound(family, sounds)):
        without, batch = plain([text, other]), blank([text, other])
        right = outcome(model, without)
        runs.clear()
        assert_alike(outcome(model, batch), right)
        work.add(tuple(runs))
        towers = [w for name, w in model.named_parameters() if "audio_tower.conv" in name]
        assert towers and all(weight.grad is not None for weight in towers)
        positions = [
            positions_during(model, functools.partial(model, **each))[:, each["attention_mask"] > 0]
            for each in (without, batch)
        ]
        assert torch.equal(*positions)
    assert len(work) == 1

"""ms-swift's Omni templates, which import qwen_omni_utils and patch its constants."""

import json
import sys

import pytest
import torch
import transformers

from tests.frameworks import media
from tests.frameworks.real.recipes import shell
from tests.support import omni, sounds

PROGRAM = """
import json, sys, swift, torch, qwen_omni_utils
processor = swift.get_processor("model", model_type=sys.argv[1], use_hf=True)
template = swift.get_template(processor, max_length=10**6)
template.set_mode("train")
encoded = [template.encode(record) for record in json.load(open(sys.argv[2] + ".json"))]
torch.save([{key: torch.as_tensor(value) for key, value in each.items() if value is not None}
            for each in encoded], sys.argv[2] + ".pt")
print("fetch_video is from", qwen_omni_utils.fetch_video.__module__)
"""
# Its templates have the released tokens built in.
RELEASED = {
    "Qwen2_5Omni": ("qwen2_5_omni", "IMAGE VIDEO AUDIO vision_bos vision_eos audio_bos audio_eos"),
    "Qwen3OmniMoe": (
        "qwen3_omni_moe",
        "image_pad video_pad audio_pad vision_start vision_end audio_start audio_end",
    ),
}


def record(kind, source):
    question = {"role": "user", "content": f"<{kind}>What is this?"}
    return {"messages": [question, {"role": "assistant", "content": "Bars."}], f"{kind}s": [source]}


@pytest.mark.parametrize("family", RELEASED)
def test_good_records_keep_their_bits_and_a_cut_video_is_encoded(tmp_path, files, family):
    model_type, names = RELEASED[family]
    tokens = dict(zip(omni.TOKENS, (f"<|{name}|>" for name in names.split()), strict=True))
    processor = omni.make_processor(family, tokens)
    processor.save_pretrained(tmp_path / "model")
    settings = omni.thinker_settings(processor, family)
    config = getattr(transformers, f"{family}Config")(thinker_config=settings)
    config.save_pretrained(tmp_path / "model")
    for name in ("aac.mp4", "cut-aac.mp4"):
        sounds.write(tmp_path / name, *sounds.VIDEOS["aac.mp4"], picture_from=0)
    media.cut(tmp_path / "cut-aac.mp4")
    talk = sounds.write(tmp_path / "talk.wav", *sounds.FILES["stereo.wav"])
    good = [record("image", str(files / "photo.jpg")), record("audio", talk)]
    good.append(record("video", str(tmp_path / "aac.mp4")))
    (tmp_path / "bare.json").write_text(json.dumps(good))
    cut = record("video", str(tmp_path / "cut-aac.mp4"))
    (tmp_path / "ours.json").write_text(json.dumps([*good, cut]))
    (tmp_path / "encode.py").write_text(PROGRAM)

    command = f"{sys.executable} encode.py {model_type}"
    variables = {"USE_AUDIO_IN_VIDEO": 1, "FPS_MAX_FRAMES": 6, "VIDEO_MAX_TOKEN_NUM": 130}
    assert "from qwen_omni_utils" in shell(f"{command} bare", tmp_path, **variables)
    output = shell(f"qwen-vl-safe run --ledger ledger -- {command} ours", tmp_path, **variables)
    assert "from qwen_vl_safe" in output

    bare, (*ours, repaired) = (torch.load(tmp_path / f"{way}.pt") for way in ("bare", "ours"))
    torch.testing.assert_close(ours, bare, rtol=0, atol=0)
    assert ours[2]["video_grid_thw"][0, 0] == 3  # FPS_MAX_FRAMES has had its effect
    assert repaired.keys() == ours[2].keys() >= {"input_features", "pixel_values_videos"}
    assert media.files_named(tmp_path / "ledger", "repair") == {"cut-aac.mp4"}

"""A tiny Qwen2-VL, in the form that the transformers of older frameworks knows."""

import runpy
from pathlib import Path

import transformers


def save_model(folder):
    tiny = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
    tokenizer = tiny["make_tokenizer"](chat_template=tiny["CHAT_TEMPLATE"])
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessor().save_pretrained(folder)
    token = tokenizer.convert_tokens_to_ids
    config = transformers.Qwen2VLConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
        vision_config={"depth": 1, "num_heads": 2, "embed_dim": 32, "hidden_size": 32},
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    return tokenizer

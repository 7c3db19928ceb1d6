"""Tiny Omni thinkers with random weights, and real processors for them."""

import runpy
from pathlib import Path

import transformers

# By its path, since a framework may install a package named "examples".
_TINY = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tiny_qwen.py"))
FAMILIES = {"Qwen2_5Omni": 14, "Qwen3OmniMoe": 16}
TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "audio": "<|AUDIO|>",
    "vision_bos": "<|vision_start|>",
    "vision_eos": "<|vision_end|>",
    "audio_bos": "<|audio_bos|>",
    "audio_eos": "<|audio_eos|>",
}
CHAT_TEMPLATE = _TINY["CHAT_TEMPLATE"].replace(
    "{% else %}{{ part.text }}",
    "{% elif part.type == 'audio' or 'audio' in part or 'audio_url' in part %}"
    "<|audio_bos|><|AUDIO|><|audio_eos|>{% else %}{{ part.text }}",
)


def make_processor(family, tokens=TOKENS):
    tokens = {f"{name}_token": token for name, token in tokens.items()}
    return getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=FAMILIES[family]),
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=FAMILIES[family]),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=_TINY["make_tokenizer"](extra_special_tokens=tokens),
        chat_template=CHAT_TEMPLATE,
    )


def thinker_settings(processor, family):
    def id_of(name):
        return processor.tokenizer.convert_tokens_to_ids(getattr(processor, f"{name}_token"))

    width = 32
    text = {"vocab_size": len(processor.tokenizer), "num_hidden_layers": 2, "head_dim": 16}
    text |= {"hidden_size": width, "intermediate_size": width}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 2, "num_heads": 2, "patch_size": FAMILIES[family]}
    vision |= {"hidden_size": width, "intermediate_size": width, "out_hidden_size": width}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": width}
    audio |= {"d_model": width, "output_dim": width}
    if family == "Qwen2_5Omni":
        vision |= {"fullatt_block_indexes": [1]}
        suffix = "index"
    else:
        text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": width}
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        audio |= {"downsample_hidden_size": 8, "n_window": 50}
        suffix = "id"
    return {
        "text_config": text,
        "vision_config": vision,
        "audio_config": audio,
        **{f"{kind}_token_{suffix}": id_of(kind) for kind in ("image", "video", "audio")},
        "audio_start_token_id": id_of("audio_bos"),
        "audio_end_token_id": id_of("audio_eos"),
        "vision_start_token_id": id_of("vision_bos"),
    }


def make_thinker(processor, family):
    config = getattr(transformers, f"{family}ThinkerConfig")(**thinker_settings(processor, family))
    return getattr(transformers, f"{family}ThinkerForConditionalGeneration")(config)

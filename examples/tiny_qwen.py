"""Tiny Qwen-VL models with random weights, and real processors for them. Nothing is downloaded."""

import tokenizers
import transformers

SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
# It tells parts apart as the released templates do.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' or 'image' in part or 'image_url' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' or 'video' in part %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n<tools>{% for tool in tools %}{{ tool | tojson }}"
    "{% endfor %}</tools><|im_end|>\n{% endif %}"
) + CHAT_TEMPLATE.replace(
    "<|im_end|>",
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>",
)
PATCH_SIZES = {"Qwen2VL": 14, "Qwen2_5_VL": 14, "Qwen3VL": 16}


def make_tokenizer(merges=(), **settings):
    """One token for each byte, and one for each pair in ``merges``."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    return transformers.Qwen2TokenizerFast(
        tokenizer_object=core, pad_token=SPECIAL_TOKENS[0], eos_token="<|im_end|>", **settings
    )


def make_processor(family="Qwen3VL", chat_template=CHAT_TEMPLATE):
    patch_size = PATCH_SIZES[family]
    videos = "Qwen3VLVideoProcessor" if family == "Qwen3VL" else "Qwen2VLVideoProcessor"
    return getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=patch_size),
        tokenizer=make_tokenizer(),
        video_processor=getattr(transformers, videos)(patch_size=patch_size),
        chat_template=chat_template,
    )


def make_model(processor, family="Qwen3VL", **text_settings):
    """Qwen3VLMoe and Qwen3_5 take Qwen3VL's processor."""
    width, token = 32, processor.tokenizer.convert_tokens_to_ids
    patch_size = processor.image_processor.patch_size
    text = {
        "vocab_size": len(processor.tokenizer),
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "bos_token_id": None,
        "eos_token_id": token("<|im_end|>"),
        "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        **text_settings,
    }
    vision = {"depth": 2, "num_heads": 2, "hidden_size": width, "patch_size": patch_size}
    vision |= {
        "Qwen2VL": {"embed_dim": width},
        "Qwen2_5_VL": {"fullatt_block_indexes": [1]},
    }.get(family, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16})
    if family != "Qwen2VL":
        vision |= {"intermediate_size": width, "out_hidden_size": width}
    config = getattr(transformers, f"{family}Config")(
        text_config=text,
        vision_config=vision,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)

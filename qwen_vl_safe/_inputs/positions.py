"""What keeps samples apart in one row: their positions, and for an old torch a mask.

transformers takes ``position_ids`` of 4 x 1 x tokens. The last three rows are the model's M-RoPE
positions. The first counts each sample's tokens from 0, and where it starts again, attention is
cut. That happens only if there is neither a padding mask nor a cache.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._models.known import FAMILIES, family_of_model, possible_families
from qwen_vl_safe.errors import RequestError

_MASKED_ATTENTION = (None, "eager", "sdpa", "flex_attention")
_ROUTER_LOSS = "output_router_logits"


def mixes_images_and_videos(processor: Processor, config: object) -> bool:
    """Whether the model can take both in one batch."""
    import transformers

    major = int(transformers.__version__.partition(".")[0])
    families = possible_families(processor, config)
    return all(major >= family.mixes_images_and_videos_from for family in families)


def sees_masked_tokens_of_lone_row(processor: Processor, config: object) -> bool:
    """In some releases, such as 5.6, linear attention ignores the mask of a batch of one row."""
    import transformers

    is_linear = any(each.has_linear_attention for each in possible_families(processor, config))
    if not (is_linear and hasattr(transformers, "Qwen3_5Config")):
        return False
    modeling = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    states, mask = torch.ones(1, 2, 1), torch.zeros(1, 2)
    return bool(modeling.apply_mask_to_padding_states(states, mask).any())


def require_packable(config: Any, *, with_fillers: bool) -> None:
    model_type = getattr(config, "model_type", None)
    if model_type is None:
        raise RequestError("padding_free needs the model's positions; pass config=model.config")
    family = family_of_model(model_type)
    if family is None or not family.packs:
        packable = ", ".join(name for each in FAMILIES if each.packs for name in each.model_types)
        why = f"only {packable} are known to keep the samples of one row apart"
        if family is not None and family.has_linear_attention:
            why = "its linear attention carries state from one sample to the next"
        raise RequestError(f"padding_free cannot serve {model_type}: {why}. Use padded batches.")
    parts = (config, config.get_text_config())
    if (
        with_fillers
        and _has_experts(config)
        and any(getattr(p, _ROUTER_LOSS, False) for p in parts)
    ):
        raise RequestError(
            f"with {_ROUTER_LOSS}, the experts' auxiliary loss would count what blank_image and "
            "pad_to_multiple_of add to a padding-free row. Leave both out, or use padded batches."
        )
    if (attention := _attention(config)) not in _MASKED_ATTENTION and "flash" not in str(attention):
        raise RequestError(f"padding_free cannot tell whether {attention} keeps samples apart")
    if _needs_mask(config) and getattr(config.get_text_config(), "use_sliding_window", False):
        raise RequestError("padding_free with a sliding window needs torch 2.6 or later")


def rope_positions(
    config: Any, rows: Sequence[torch.Tensor], media: Mapping[str, Any]
) -> list[torch.Tensor]:
    """3 x tokens for each row of ids. ``media`` has the grids and rates of all rows, in order."""
    if not any(key.endswith("_grid_thw") for key in media):
        return [torch.arange(len(row)).expand(3, -1) for row in rows]
    ids = pad_sequence(list(rows), batch_first=True, padding_value=-1)
    known = {
        **media,
        "input_ids": ids,
        "attention_mask": (ids >= 0).long(),
        "mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id),
    }
    rope_index = _without_weights(config).get_rope_index
    wanted = inspect.signature(rope_index).parameters
    positions, _ = rope_index(**{name: known[name] for name in wanted if name in known})
    return [positions[:, number, : len(row)] for number, row in enumerate(rows)]


def separators(config: Any, lengths: Sequence[int], *, with_fillers: bool) -> dict[str, Any]:
    """The inputs, beside ``position_ids``, that keep samples from each other and from fillers."""
    inputs: dict[str, Any] = {"use_cache": False}
    if with_fillers and _has_experts(config):
        # Only a padding mask hides tokens from the auxiliary loss, and this row can have none.
        # A call that asks for that loss by keyword now fails on the repeated keyword.
        inputs[_ROUTER_LOSS] = False
    if not _needs_mask(config):
        return inputs
    sample = torch.repeat_interleave(torch.tensor(lengths))
    mask = (sample[:, None] == sample).tril()[None, None]
    if _attention(config) != "sdpa":  # the others add their mask to the scores
        mask = torch.where(mask, 0.0, -torch.inf)
    return inputs | {"attention_mask": mask}


def _has_experts(config: Any) -> bool:
    return any(config.model_type in family.types_with_experts for family in FAMILIES)


def _needs_mask(config: Any) -> bool:
    """Below torch 2.6, transformers makes no mask from the positions, and does not say so."""
    return torch.__version__ < "2.6" and _attention(config) in _MASKED_ATTENTION


def _attention(config: Any) -> str | None:
    return getattr(config.get_text_config(), "_attn_implementation", None)


def _without_weights(config: Any) -> Any:
    """The model's arithmetic differs between families and releases, and reads only its config."""
    from transformers import MODEL_MAPPING

    model = object.__new__(MODEL_MAPPING[type(config)])
    torch.nn.Module.__init__(model)
    model.config = config
    return model

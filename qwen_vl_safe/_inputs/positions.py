"""What keeps samples apart in one row: their positions, and for an old torch a mask.

transformers takes ``position_ids`` of 4 x 1 x tokens. The last three rows are the model's M-RoPE
positions. The first counts each sample's tokens from 0, and where it starts again, attention is
cut. That happens only if there is neither a padding mask nor a cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from qwen_vl_safe.errors import RequestError

# Those for which the tests show a packed row to give the padded batch's loss and gradients.
_PACKABLE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_MASKED_ATTENTION = (None, "eager", "sdpa", "flex_attention")


def require_packable(config: Any) -> None:
    if (family := getattr(config, "model_type", None)) is None:
        raise RequestError("padding_free needs the model's positions; pass config=model.config")
    if family not in _PACKABLE:
        why = "its linear attention carries state from one sample to the next"
        if "linear_attention" not in (getattr(config.get_text_config(), "layer_types", None) or ()):
            why = f"only {', '.join(_PACKABLE)} are known to keep the samples of one row apart"
        raise RequestError(f"padding_free cannot serve {family}: {why}. Use padded batches.")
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


def separators(config: Any, lengths: Sequence[int]) -> dict[str, Any]:
    """The inputs, beside ``position_ids``, without which samples would see each other."""
    if not _needs_mask(config):
        return {"use_cache": False}
    sample = torch.repeat_interleave(torch.tensor(lengths))
    mask = (sample[:, None] == sample).tril()[None, None]
    if _attention(config) != "sdpa":  # the others add their mask to the scores
        mask = torch.where(mask, 0.0, -torch.inf)
    return {"use_cache": False, "attention_mask": mask}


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

"""Whether a DataLoader serves training, the only place where one record is as good as another.

In inference, a benchmark or an evaluation by generation, each answer is matched to its record, so
a stand-in would be scored or saved under the wrong name. transformers' ``Trainer`` says which it is
doing. Elsewhere the signs are an optimizer, a loaded model, and whether gradients are on.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any, Literal

from qwen_vl_safe._frameworks.hooks import Call, Hook

Purpose = Literal["training", "validation", "inference"]  # validation gives only a loss or a metric

_HARNESSES = ("lmms_eval", "lm_eval", "vlmeval", "evalscope")
# It validates with gradients off, and its policies may hold a language model, but never generate.
_LEROBOT_TRAINER = "lerobot.scripts.lerobot_train"
_STATED: ContextVar[Purpose | None] = ContextVar("qwen_vl_safe_purpose", default=None)
_made: set[Literal["optimizer", "model"]] = set()  # in this process


def current_purpose() -> Purpose:
    import torch

    if (stated := _STATED.get()) is not None:
        return stated
    if "optimizer" not in _made:
        runs_a_model = "model" in _made or any(name in sys.modules for name in _HARNESSES)
        return "inference" if runs_a_model or not torch.is_grad_enabled() else "training"
    if torch.is_grad_enabled():
        return "training"
    may_generate = "model" in _made and _LEROBOT_TRAINER not in sys.modules
    return "inference" if may_generate else "validation"


def _optimizer_init(call: Call) -> Any:
    _made.add("optimizer")
    return call()


def _model_init(call: Call) -> Any:
    _made.add("model")
    return call()


def _evaluate(call: Call) -> Any:
    settings = call["self"].args
    # The second is a setting of TRL's online trainers, such as GRPO.
    generates = getattr(settings, "predict_with_generate", False) or hasattr(
        settings, "num_generations"
    )
    return _with_purpose("inference" if generates else "validation", call)


def _predict(call: Call) -> Any:
    return _with_purpose("inference", call)


def _with_purpose(purpose: Purpose, call: Call) -> Any:
    token = _STATED.set(purpose)
    try:
        return call()
    finally:
        _STATED.reset(token)


HOOKS = (
    Hook("torch.optim.optimizer", "Optimizer.__init__", (), _optimizer_init),
    Hook("transformers.modeling_utils", "PreTrainedModel.post_init", (), _model_init),
    Hook("transformers.trainer", "Trainer.evaluate", ("self",), _evaluate),
    Hook("transformers.trainer", "Trainer.predict", (), _predict),
)

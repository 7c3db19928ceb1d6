"""TRL's trainers that generate their own completions. They load videos, and drop the pixels."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe.errors import RequestError

ONLINE_TRAINERS = {
    f"trl.trainer.{name.lower()}_trainer": f"{name}Trainer" for name in ("GRPO", "RLOO")
}
ROLLOUT = "_generate_and_score_completions"


def has_online_trainer() -> bool:
    return any(module in sys.modules for module in ONLINE_TRAINERS)


def parts_in(row: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    prompt = row.get("prompt")
    for message in prompt if isinstance(prompt, list) else ():
        if isinstance(message.get("content"), list):
            yield from message["content"]


def _refuse_unseen_video(call: Call) -> Any:
    trainer = call["self"]
    if any(map(_has_video, call["inputs"])) and _drops_video(trainer):
        raise RequestError(
            f"a prompt has a video, and TRL's {type(trainer).__name__} does not give the model a "
            "video's pixels when it trains, so it would learn to answer without looking. Give the "
            "frames as images, or use a trainer that takes video, such as ms-swift's or verl's."
        )
    return call()


def _has_video(row: Mapping[str, Any]) -> bool:
    from qwen_vl_safe._request.kinds import KINDS
    from qwen_vl_safe._request.parts import is_given, is_sequence

    types = {part.get("type") for part in parts_in(row)}
    if "video" in types:
        return True
    if "image" in types or any(is_given(row.get(name)) for name in KINDS["image"].columns):
        return False  # then a column of videos may only say where the images come from
    suffixes = tuple(KINDS["video"].suffixes.split())
    cells: list[Any] = [row.get(name) for name in KINDS["video"].columns]
    sources = [each for cell in cells for each in (cell if is_sequence(cell) else [cell])]
    return any(isinstance(each, str) and each.lower().endswith(suffixes) for each in sources)


def _drops_video(trainer: Any) -> bool:
    """False where a later release, or the user's subclass, may pass it on."""
    if not hasattr(trainer.processing_class, "image_processor"):
        return False  # a model of text alone
    forward = trainer._get_per_token_logps_and_entropies
    steps = (forward, trainer.compute_loss, getattr(trainer, "_compute_loss", forward))
    is_trls = all(step.__module__.startswith("trl.") for step in steps)
    return is_trls and "pixel_values_videos" not in inspect.signature(forward).parameters


HOOKS = tuple(
    Hook(
        module,
        f"{name}.{ROLLOUT}",
        ("self", "inputs"),
        _refuse_unseen_video,
        True,
        steps_aside=False,
    )
    for module, name in ONLINE_TRAINERS.items()
)

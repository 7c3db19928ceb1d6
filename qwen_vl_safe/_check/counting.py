"""A record's prompt and length: by our own plan for it, or by a trainer's rules."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.tasks import LengthTask, Problem, Verdict
from qwen_vl_safe._inputs.budget import fitted
from qwen_vl_safe._inputs.call import Call, read_call
from qwen_vl_safe._inputs.labels import IGNORED, assistant_labels
from qwen_vl_safe._inputs.plan import Plan, plans_of
from qwen_vl_safe._loader.handlers import Loaded
from qwen_vl_safe._models.model import Model
from qwen_vl_safe.errors import LimitError, RequestError


class Counted(NamedTuple):
    prompt: str  # with one pad token for each medium
    verdict: Verdict
    labelled: list[tuple[int, bool]] | None = None  # each token of the prompt, and if it is learned


def count_tokens(task: LengthTask, settings: CheckSettings) -> Counted:
    model, trainer, limit = settings.model, settings.trainer, settings.max_tokens
    assert model is not None
    remedy, labelled, remarks = "", None, []
    if trainer.name is None:
        call = _call_for(task, model, settings)
        shapes = (each.shape for each in task.measures)
        plans = plans_of(call, [Loaded(i, s, []) for i, s in zip(call.items, shapes, strict=True)])
        prompt, length = "".join(plan.text for plan in plans), sum(plan.length for plan in plans)
        try:
            labelled = [token for plan in plans for token in _labelled(plan)]
        except RequestError as error:  # the template is not Qwen's, which only labels need
            remarks.append(f"records whose learned tokens cannot be found ({error})")
        if limit is not None and length > limit:
            remedy = _what_shrinking_does(plans, limit, call)
    else:
        seen = [each for each in task.measures if each.kind != "audio"]
        chats = (task.chat, *task.chat.packed_with)
        prompt = "".join(trainer.text(chat, seen, model) for chat in chats)
        length = model.length(prompt, [each.shape for each in seen])
    problems, learned = [], None
    if labelled is not None:
        learned = sum(is_learned for _, is_learned in labelled)
    if limit is not None and length > limit:
        detail = f"it has {length:,} tokens, and the limit is {limit:,}{remedy}"
        problems.append(Problem("error", "too_long", detail))
    elif trainer.cutoff_len is not None and length > trainer.cutoff_len:
        remarks.append(f"records longer than cutoff_len, which {trainer.title} cuts")
    verdict = Verdict(problems, tokens=length, remarks=remarks, learned=learned)
    return Counted(prompt, verdict, labelled)


def _labelled(plan: Plan) -> Iterable[tuple[int, bool]]:
    """By the code that labels a sample. Pad tokens get no label, so one may stand for them all."""
    ids = plan.ids
    if not any(turn.is_learned for turn in plan.record.turns):
        return ((token, False) for token in ids)
    row = np.array([ids])
    labels = assistant_labels([plan], {"input_ids": row, "attention_mask": np.ones_like(row)})
    return zip(ids, (np.asarray(labels)[0] != IGNORED).tolist(), strict=True)


def _call_for(task: LengthTask, model: Model, settings: CheckSettings) -> Call:
    call = read_call(
        model.processor,
        list(task.records),
        options=settings.loader.options,
        use_audio_in_video=settings.hears_videos,
        images_kwargs=settings.defaults["image"],
        videos_kwargs=settings.defaults["video"],
    )
    # That loader has the constants of the main process.
    return replace(call, loader=settings.loader)


def _what_shrinking_does(plans: list[Plan], limit: int, call: Call) -> str:
    """Both have a ``max_tokens``. The check's leaves records out, and ``ChatDataset``'s shrinks."""
    try:
        for number, plan in enumerate(plans):
            fitted(plan, limit, call, number)
    except LimitError:
        return "; ChatDataset's max_tokens cannot shrink it that far"
    return "; ChatDataset's max_tokens would shrink its media instead of leaving it out"

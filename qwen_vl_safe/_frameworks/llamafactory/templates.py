"""The words that LLaMA-Factory puts around a record. It does not use the model's chat template."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from qwen_vl_safe._frameworks.rules import render_text
from qwen_vl_safe.errors import RequestError

if TYPE_CHECKING:
    from qwen_vl_safe._models.model import Model

_THOUGHT = re.compile("<think>\n.*?\n</think>\n\n", re.DOTALL)
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


class TrainerTemplate(NamedTuple):
    system: str = ""
    thinks: bool = False
    writes_times: bool = True  # before each step of a video


TEMPLATES = {
    "qwen2_vl": TrainerTemplate("You are a helpful assistant.", writes_times=False),
    "qwen3_vl": TrainerTemplate(thinks=True),
    "qwen3_vl_nothink": TrainerTemplate(),
    "qwen3_5": TrainerTemplate(thinks=True),
    "qwen3_5_nothink": TrainerTemplate(),
    "qwen3_6": TrainerTemplate(thinks=True),
}


class Wording(NamedTuple):
    """The settings of a training YAML that change a record's text."""

    template: str | None = None  # None: the processor's chat template is taken to be like it
    default_system: str | None = None
    enable_thinking: bool = True
    preserve_thinking: bool = False
    mask_history: bool = False
    stage: str = "sft"

    @property
    def is_known(self) -> bool:
        return self.template is None or self.template in TEMPLATES

    def require_video_like(self, model: Model) -> None:
        if self.template and TEMPLATES[self.template].writes_times != bool(model.family.video_text):
            raise RequestError(
                f"cannot count a video's tokens: the template {self.template!r} is for another "
                f"family of models than {type(model.processor).__name__}"
            )

    def render(
        self, messages: list[dict[str, Any]], keywords: Mapping[str, Any], model: Model
    ) -> str:
        template = TEMPLATES.get(self.template or "", TrainerTemplate())
        if template.thinks:
            messages = self._with_thoughts(messages)
        system = template.system if self.default_system is None else self.default_system
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if self.template is None or keywords.get("tools"):
            return render_text(model, messages, keywords)
        return "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)

    def _with_thoughts(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A learned answer gets an empty thought if it has none. Others may lose theirs."""
        drops_earlier = (self.mask_history or self.stage != "sft") and not self.preserve_thinking
        learns_earlier = self.stage == "sft" and not drops_earlier
        changed = [dict(message) for message in messages]
        answers = [message for message in changed if message["role"] == "assistant"]
        for answer in answers:
            text = answer["content"]
            is_learned = learns_earlier or answer is answers[-1]
            loses_thought = not self.enable_thinking if is_learned else drops_earlier
            if loses_thought:
                text = _THOUGHT.sub("", text).lstrip("\n")
            if is_learned and "<think>" not in text and "</think>" not in text:
                text = _EMPTY_THOUGHT + text
            answer["content"] = text
        return changed


def wording_in(config: Mapping[str, Any]) -> Wording:
    given = {name: config[name] for name in Wording._fields if name in config}
    for name, value in given.items():
        is_switch = isinstance(Wording._field_defaults[name], bool)
        if not isinstance(value, bool if is_switch else str):
            expected = "true or false" if is_switch else "text"
            raise RequestError(f"{name} must be {expected}, not {value!r:.80}")
    return Wording(**given)

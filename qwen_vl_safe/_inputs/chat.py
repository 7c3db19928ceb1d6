"""Applies a processor's chat template, and refuses a record that would not come through whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._request.kinds import VISION_KINDS, Kind
from qwen_vl_safe._request.parts import parts_of
from qwen_vl_safe.errors import InvalidElementError, RequestError, is_machine_fault, summary_of

Conversation = Sequence[Mapping[str, object]]
_Result = TypeVar("_Result")

PLAIN_CONVERSATION: Conversation = [
    {"role": role, "content": [{"type": "text", "text": "Hello"}]} for role in ("user", "assistant")
]

_FROM_THE_RECORD = ("tools", "documents")
_FOR_TRANSFORMERS = ("chat_template", "continue_final_message", *_FROM_THE_RECORD)
_QWENS_SWITCHES = ("enable_thinking", "add_vision_id")
_USUAL_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Template:
    """A processor's chat template, with one call's keywords."""

    processor: Processor
    keywords: Mapping[str, Any]
    names: frozenset[str]  # every name that the template's code uses

    def render(self, conversation: Conversation) -> str:
        text: str = self.processor.apply_chat_template(
            list(conversation), tokenize=False, **self.keywords
        )
        return text

    def render_whole(
        self, conversation: Conversation, number: int, kinds: Iterable[Kind] = VISION_KINDS
    ) -> str:
        """``render``, for a conversation whose media parts are ``{"type": kind, kind: ...}``."""
        if not conversation:
            raise InvalidElementError(f"conversation {number} has no messages")
        settings = {k: v for k, v in self.keywords.items() if k not in _FROM_THE_RECORD}
        text = blaming_the_record(
            f"the chat template rejects conversation {number}",
            lambda: self._with_every_role(conversation, number),
            lambda: replace(self, keywords=settings).render(PLAIN_CONVERSATION),
        )
        self._check_media(conversation, number, text, kinds)
        return text

    def _with_every_role(self, conversation: Conversation, number: int) -> str:
        text = self.render(conversation)
        for position, message in enumerate(conversation):
            role = message.get("role")
            is_late_system = role == "system" and position > 0
            if role in _USUAL_ROLES and not is_late_system:
                continue
            changed = [*conversation]
            changed[position] = {"role": role, "content": f"not {message.get('content')}"}
            if self.render(changed) == text:
                remedy = f"use one of {', '.join(_USUAL_ROLES)}"
                if is_late_system:
                    remedy = "it shows only a first one, so put its text there"
                raise InvalidElementError(
                    f"conversation {number}, message {position}: the chat template leaves out "
                    f"the role {role!r:.60}; {remedy}"
                )
        return text

    def _check_media(
        self, conversation: Conversation, number: int, text: str, kinds: Iterable[Kind]
    ) -> None:
        for kind in kinds:
            token = getattr(self.processor, f"{kind}_token", None)
            roles = [
                str(message.get("role"))
                for message in conversation
                for part in parts_of(message)
                if isinstance(part, Mapping) and part.get("type") == kind
            ]
            if token is None or (places := text.count(token)) == len(roles):
                continue
            reason = f"its text holds a literal {token}"
            if places < len(roles):
                turns = " or ".join(repr(role[:60]) for role in sorted({*roles} - {"user"}))
                reason = f"the chat template shows no {kind} in a {turns or 'user'} turn"
            raise InvalidElementError(
                f"conversation {number} has {len(roles)} {kind} parts and places for {places}: "
                f"{reason}"
            )

    def require_tools_shown(self, conversation: Conversation, number: int) -> None:
        given = {
            "tools": bool(self.keywords.get("tools")),
            "tool_calls": any(message.get("tool_calls") for message in conversation),
        }
        if unread := [name for name, used in given.items() if used and name not in self.names]:
            raise InvalidElementError(
                f"conversation {number} has {' and '.join(unread)}, which the chat template "
                "ignores; pass a chat_template that shows them"
            )


def split_template(
    processor: Processor, keywords: Mapping[str, Any], add_generation_prompt: bool
) -> tuple[Template, dict[str, Any]]:
    """The template with the keywords that are meant for it, and the other keywords."""
    rest = dict(keywords)
    given = dict(rest.pop("chat_template_kwargs", None) or {})
    names = _names_in(_source(processor, rest.get("chat_template") or given.get("chat_template")))
    for name in (rest.keys() - {"audio"}) & {*names, *_FOR_TRANSFORMERS, *_QWENS_SWITCHES}:
        given[name] = rest.pop(name)
    # transformers 5 warns on every call of a keyword that the template does not use.
    used = {k: v for k, v in given.items() if k in names or k in _FOR_TRANSFORMERS}
    used = {name: value for name, value in used.items() if value is not None}
    if add_generation_prompt and used.get("continue_final_message"):
        raise RequestError("give either add_generation_prompt or continue_final_message, not both")
    return Template(
        processor, {"add_generation_prompt": add_generation_prompt, **used}, names
    ), rest


def _source(processor: Processor, chosen: str | None) -> str:
    stored = getattr(processor, "chat_template", None)
    source = (
        stored.get(chosen or "default", chosen) if isinstance(stored, dict) else chosen or stored
    )
    if not isinstance(source, str):
        raise RequestError("the processor has no default chat template; pass chat_template")
    return source


@functools.lru_cache(maxsize=16)
def _names_in(source: str) -> frozenset[str]:
    import jinja2

    try:  # parsing would need transformers' own tags
        return frozenset(
            text for _, kind, text in jinja2.Environment().lex(source) if kind == "name"
        )
    except jinja2.TemplateSyntaxError as error:
        raise RequestError(f"the chat template is malformed ({summary_of(error)})") from error


def blaming_the_record(
    refusal: str, work: Callable[[], _Result], without_the_record: Callable[[], object]
) -> _Result:
    """Run ``work``. Its error is the record's, unless the same call fails on harmless input too.

    Templates and processors raise errors of every type, so the type cannot tell whose fault it is.
    """
    try:
        return work()
    except Exception as error:
        if isinstance(error, (InvalidElementError, ImportError)) or is_machine_fault(error):
            raise
        try:
            without_the_record()
        except Exception as general:
            if is_machine_fault(general):
                raise
            raise RequestError(
                f"this fails for any record; check the keywords ({summary_of(general)})"
            ) from general
        raise InvalidElementError(f"{refusal} ({summary_of(error)})") from error

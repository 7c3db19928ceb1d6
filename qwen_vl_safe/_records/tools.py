"""Tool calls and the schemas of tools, in the forms of OpenAI, Anthropic and the trainers."""

from __future__ import annotations

from collections.abc import Mapping

from qwen_vl_safe._records.cells import decoded, entries, null_keys, shape_of, without_nulls
from qwen_vl_safe._records.record import Json, RefusedError, ToolCall

_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
_CALL_KEYS = frozenset(("name", "type", "id", "call_id", "index", "function", *_ARGUMENT_KEYS))
_MAY_BE_NULL = ("default", "const")  # in a JSON Schema


def calls_in(value: object, is_padded: bool) -> list[ToolCall]:
    """One call or a list of them, or the JSON text of either."""
    return [_call(entry.value, is_padded) for entry in entries(decoded(value), ())]


def _call(given: object, is_padded: bool) -> ToolCall:
    call = decoded(given)
    if not isinstance(call, Mapping):
        raise RefusedError(
            f"a tool call must be JSON with a 'name' and 'arguments', not {call!r:.80}"
        )
    function = decoded(call.get("function"))
    fields = {key: value for key, value in call.items() if value is not None}
    if isinstance(function, Mapping):
        fields |= {key: value for key, value in function.items() if value is not None}
    name = fields.get("name")
    if not isinstance(name, str):
        raise RefusedError(f"a tool call has no 'name', only {shape_of(fields)}")
    for key in fields.keys() - _CALL_KEYS:
        raise RefusedError(f"a tool call has the unknown key {key!r}; put it into 'arguments'")
    stored: object = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), {})
    if is_padded:
        stored = without_nulls(stored)
    arguments = {} if stored == "" else decoded(stored)
    if not isinstance(arguments, Mapping):
        raise RefusedError(
            f"the arguments of the call to {name!r:.60} must be a JSON object, not {stored!r:.80}"
        )
    return ToolCall(name, arguments, fields.get("id"))


def schemas_in(value: object, is_padded: bool) -> tuple[Json, ...]:
    """The tools, each as ``{"type": "function", "function": ...}``."""
    schemas: list[Json] = []
    for entry in entries(decoded(value), ()):
        schema = decoded(entry.value)
        if is_padded or any(key not in _MAY_BE_NULL for key in null_keys(schema)):
            schema = without_nulls(schema)
        if not isinstance(schema, Mapping):
            raise RefusedError(f"its tools must be JSON schemas, not {schema!r:.80}")
        if "function" not in schema and "type" not in schema:
            schema = {"type": "function", "function": schema}
        schemas.append(schema)
    return tuple(schemas)

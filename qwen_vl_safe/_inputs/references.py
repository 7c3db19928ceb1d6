"""The answer that a generated one is to be compared with."""

from __future__ import annotations

from qwen_vl_safe._inputs.budget import plan_from_headers
from qwen_vl_safe._inputs.call import Keywords, set_up_for_measuring
from qwen_vl_safe._inputs.plan import with_boxes
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._records.boxes import has_object_tags
from qwen_vl_safe._records.record import Record


def reference_of(record: Record, processor: Processor, keywords: Keywords) -> object:
    """The text of its last answer, or that answer's tool calls, or what a column gives."""
    last = record.turns[-1] if record.turns else None
    if last is None or last.role != "assistant":
        return record.reference
    if last.calls:
        return [{"name": call.name, "arguments": dict(call.arguments)} for call in last.calls]
    if not has_object_tags([last]):
        return last.text
    # A box is written for the image at the size that the prompt gives it.
    setup = set_up_for_measuring(processor, keywords)
    (prompt,) = plan_from_headers(setup.call([record]), keywords.get("max_tokens"))
    return with_boxes(record, prompt.items, setup.model.family, setup.loader).turns[-1].text

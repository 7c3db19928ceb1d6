"""Switches skipping on in this process."""

from __future__ import annotations

import functools
from dataclasses import replace

from qwen_vl_safe._frameworks.skipping import dataloader, llamafactory, purpose, trainers

# They wrap whole loops, and an error that passes through them is the trainer's own.
HOOKS = tuple(
    replace(hook, steps_aside=False)
    for module in (dataloader, purpose, llamafactory, trainers)
    for hook in module.HOOKS
)


@functools.cache
def switch_on() -> None:
    """Imports nothing: each library is hooked when it is imported. A second call does nothing."""
    for hook in HOOKS:
        hook.apply_on_import()
    trainers.let_trl_look_at_a_bad_first_record()

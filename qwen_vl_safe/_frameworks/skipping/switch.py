"""Switches skipping on in this process."""

from __future__ import annotations

import functools
from dataclasses import replace

from qwen_vl_safe._frameworks.skipping import llamafactory, rollouts, trainers
from qwen_vl_safe._skipping.hooks import guard_every_loader

# They wrap whole loops, and an error that passes through them is the trainer's own.
HOOKS = tuple(
    replace(hook, steps_aside=False)
    for module in (llamafactory, rollouts, trainers)
    for hook in module.HOOKS
)


@functools.cache
def switch_on() -> None:
    """Imports nothing: each library is hooked when it is imported. A second call does nothing."""
    guard_every_loader()
    for hook in HOOKS:
        hook.apply_on_import()
    trainers.adapt_trl_and_lerobot()
    rollouts.adapt_trl()

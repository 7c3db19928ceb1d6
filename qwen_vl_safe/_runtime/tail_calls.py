"""Tells whether a wrapper hands our result on without a look at it."""

from __future__ import annotations

import dis
from types import CodeType, FrameType


def reaches_unseen(caller: FrameType | None, receiver: CodeType) -> bool:
    """Whether each function from ``caller`` up to ``receiver`` is at a ``return f(...)``.

    Anything else, such as bytecode of a Python that we do not know, gives False.
    """
    while caller is not None and caller.f_code is not receiver:
        steps = dis.get_instructions(caller.f_code)
        following = next((step for step in steps if step.offset > caller.f_lasti), None)
        if following is None or following.opname != "RETURN_VALUE":
            return False
        caller = caller.f_back
    return caller is not None

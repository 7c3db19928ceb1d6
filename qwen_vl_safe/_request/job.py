"""What travels down with one item while it loads."""

from __future__ import annotations

from dataclasses import dataclass

from qwen_vl_safe._request.geometry import Rules
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.options import Options


@dataclass(frozen=True)
class Rendering:
    """How decoded frames become RGB. An adapter changes the defaults to match its framework."""

    upright: bool = True  # apply the display matrix
    # As PyAV's ``to_ndarray``, wherever that reads the colour tags rightly.
    pyavs_own_colours: bool = False


@dataclass(frozen=True)
class Job:
    options: Options
    rules: Rules
    factor: int  # output sides are multiples of it
    threads: int
    deadline: Deadline
    backends: tuple[str, ...]
    is_under_run: bool = False  # under ``run`` or ``install``
    rendering: Rendering = Rendering()
    reads_on: bool = False  # a video stays open, and a read may ask for what follows the last
    verifies_jpegs: bool = (
        False  # FFmpeg too reads each JPEG, for the few more faults that it finds
    )

"""What a row of the sweep is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.sweep_inputs import Inputs


def assert_equal(ours: Any, theirs: Any) -> None:
    """A peer may give fewer keys than we do."""
    if isinstance(theirs, Mapping):
        for key, value in theirs.items():
            assert_equal(ours[key], value)
    elif isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    elif isinstance(theirs, Image.Image):
        assert (ours.size, ours.tobytes()) == (theirs.size, theirs.tobytes())
    else:
        assert np.array_equal(ours, theirs)


class Case(NamedTuple):
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    compare: Callable[[Any, Any], None] | None = assert_equal


class Work(NamedTuple):
    make: Callable[[Inputs, Any], Case]
    sizes: tuple[Any, ...]  # small, and large unless the work takes no input


WORK: dict[str, Work] = {}


def row(title: str, *sizes: Any):
    """Adds a row. The function gets the inputs and one of the sizes, and gives a ``Case``."""

    def add(make):
        WORK[title] = Work(make, sizes)
        return make

    return add

"""The child's side of ``isolated``: runs one reader at a time on the parent's behalf."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing

import numpy as np

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._runtime.processes import Parent
from qwen_vl_safe._sources.blob import FileBlob
from qwen_vl_safe._video.backends import registry
from qwen_vl_safe._video.backends.protocol import CannotReadError, Reader
from qwen_vl_safe.errors import VisionError


def serve(parent: Parent) -> None:
    reader: Reader

    def deliver(index: int, pixels: Pixels) -> None:
        axes = np.argsort(np.abs(pixels.strides))[::-1]  # as in memory: reordering them is slow
        packed = np.ascontiguousarray(pixels.transpose(axes))
        parent.send(("frame", reader.size, reader.orientation, index, packed, np.argsort(axes)))

    with ExitStack() as stack:
        for (command, *arguments), descriptor in parent.requests():
            try:
                if command == "close":
                    stack.close()
                    parent.send(("closed",))
                    continue
                if command == "open":
                    name, settings = arguments
                    assert descriptor is not None
                    blob = stack.enter_context(FileBlob(os.fdopen(descriptor, "rb", buffering=0)))
                    reader = stack.enter_context(closing(registry.open_here(name, blob, settings)))
                else:
                    settings.deadline.end_with(arguments[0])
                    if command == "settle":
                        reader.settle()
                    else:
                        reader.read(arguments[1], deliver)
                parent.send(("state", reader.timeline, reader.size, reader.orientation))
            except (VisionError, CannotReadError, MemoryError, OSError) as error:
                parent.send(("error", error))  # the last two: faults of the machine

"""The child's side of ``isolated``: runs one reader at a time on the parent's behalf."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing

import numpy as np

from qwen_vl_safe.errors import VisionError, summary_of
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.processes import Parent
from qwen_vl_safe.sources.blob import Blob
from qwen_vl_safe.video.backends import registry
from qwen_vl_safe.video.backends.protocol import CannotReadError, Reader


def serve(parent: Parent) -> None:
    reader: Reader

    def deliver(index: int, pixels: Pixels) -> None:
        parent.send(("frame", reader.size, index, np.ascontiguousarray(pixels)))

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
                    blob = stack.enter_context(Blob(os.fdopen(descriptor, "rb", buffering=0)))
                    blob.descriptor()  # the parent shares its position
                    reader = stack.enter_context(closing(registry.open_here(name, blob, settings)))
                elif command == "settle":
                    reader.settle()
                else:
                    reader.read(arguments[0], deliver)
                parent.send(("state", reader.timeline, reader.size))
            except (VisionError, CannotReadError) as error:
                parent.send(("error", error))
            except MemoryError as error:
                parent.send(("error", CannotReadError(summary_of(error))))

"""A backend in a child process, behind the same protocol, so that a hang or a crash is an error.

``IsolatedReader`` is the parent's side, and ``serve`` the child's.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._runtime.processes import Child, ChildDiedError, ChildPool, Parent
from qwen_vl_safe._sources.blob import Blob, FileBlob
from qwen_vl_safe._video import backends
from qwen_vl_safe._video.protocol import (
    BackendCrashError,
    CannotReadError,
    Deliver,
    Reader,
    ReadSettings,
)
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import VisionError

_POOL = ChildPool("qwen_vl_safe._video.backends.isolated", most_idle=4)


class IsolatedReader:
    timeline: Timeline
    size: Size
    orientation: Orientation | None

    def __init__(self, name: str, blob: Blob, settings: ReadSettings) -> None:
        self._name, self._blob, self._settings = name, blob, settings
        self._deadline = settings.deadline
        self._open()

    def _open(self) -> None:
        self._child: Child = _POOL.take(self._name)
        self._reusable = False
        try:
            self._call(("open", self._name, self._settings), descriptor=self._blob.descriptor())
        except BaseException:
            self.close()
            raise

    def _wake(self) -> None:
        """A reader that is kept open can outlast its child: by idling, a timeout or a fork."""
        if not (self._reusable and self._child.is_fresh()):
            self._child.kill()
            self._open()
            self._call(("settle", self._deadline))

    def settle(self) -> None:
        self._wake()
        self._call(("settle", self._deadline))

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        self._wake()
        self._call(("read", self._deadline, list(indices)), deliver=deliver)

    def close(self) -> None:
        self._reusable &= self._child.is_fresh()
        if self._reusable:
            try:
                self._call(("close",))
            except (BackendCrashError, VisionError):  # the work is done; only the child is lost
                self._reusable = False
        if self._reusable:
            _POOL.give_back(self._name, self._child)
        else:
            self._child.kill()

    def _call(
        self,
        request: tuple[Any, ...],
        descriptor: int | None = None,
        deliver: Deliver | None = None,
    ) -> None:
        self._reusable = False  # until the child has answered in full
        doing = f"{self._name} was reading the video"
        try:
            self._child.send(request, self._deadline, doing, descriptor)
            while (reply := self._child.receive(self._deadline, doing))[0] == "frame":
                assert deliver is not None
                _, self.size, self.orientation, index, packed, axes = reply
                deliver(index, packed.transpose(axes))
        except ChildDiedError as death:
            raise BackendCrashError(f"it crashed ({death})") from death
        self._reusable = True
        if reply[0] == "error":
            error: Exception = reply[1]
            raise error
        if reply[0] == "state":
            _, self.timeline, self.size, self.orientation = reply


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
                    reader = stack.enter_context(closing(backends.open_here(name, blob, settings)))
                else:
                    settings.deadline.end_with(arguments[0])
                    if command == "settle":
                        reader.settle()
                    else:
                        reader.read(arguments[1], deliver)
                parent.send(("state", reader.timeline, reader.size, reader.orientation))
            except (VisionError, CannotReadError, MemoryError, OSError) as error:
                parent.send(("error", error))  # the last two: faults of the machine

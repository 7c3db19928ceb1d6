"""A backend in a child process, behind the same protocol, so that a hang or a crash is an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qwen_vl_safe.errors import VisionError
from qwen_vl_safe.geometry import Size
from qwen_vl_safe.processes import Child, ChildDiedError, ChildPool
from qwen_vl_safe.sources.blob import Blob
from qwen_vl_safe.video.backends.protocol import (
    BackendCrashError,
    CannotReadError,
    Deliver,
    ReadSettings,
)
from qwen_vl_safe.video.timeline import Timeline

_POOL = ChildPool("qwen_vl_safe.video.backends.server", most_idle=4)


class IsolatedReader:
    timeline: Timeline
    size: Size

    def __init__(self, name: str, blob: Blob, settings: ReadSettings) -> None:
        self._name, self._deadline = name, settings.deadline
        self._child: Child = _POOL.take(name)
        self._reusable = False
        try:
            self._call(("open", name, settings), descriptor=blob.descriptor())
        except BaseException:
            self.close()
            raise

    def settle(self) -> None:
        self._call(("settle",))

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        self._call(("read", list(indices)), deliver=deliver)

    def close(self) -> None:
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
                _, self.size, index, pixels = reply
                deliver(index, pixels)
        except ChildDiedError as death:
            raise BackendCrashError(f"it crashed ({death})") from death
        self._reusable = True
        if reply[0] == "error":
            error: VisionError | CannotReadError = reply[1]
            raise error
        if reply[0] == "state":
            _, self.timeline, self.size = reply

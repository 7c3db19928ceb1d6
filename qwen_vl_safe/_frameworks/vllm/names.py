"""What the plug-in shares with the loaders. vLLM always loads it, so it stays light."""

from __future__ import annotations

from qwen_vl_safe.errors import RequestError

QWEN3, QWEN2, AS_TRAINED = "safe_qwen3_vl", "safe_qwen2_vl", "safe_as_trained"
LOADERS = (QWEN3, QWEN2, AS_TRAINED)


class JpegFrames(bytes):
    """The text after the comma of a ``data:video/jpeg`` URL, in the place of a file's bytes."""


def refuse_num_frames(num_frames: object) -> None:
    if num_frames != -1:
        raise RequestError(f"{AS_TRAINED} takes nframes, as a part does, and not num_frames")

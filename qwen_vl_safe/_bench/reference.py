"""The right answer, worked out apart from the code that is measured."""

from __future__ import annotations

from typing import Any

import av
import numpy as np
import torch

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._resize.plain import interpolate
from qwen_vl_safe._video.backends.pyav.converter import Converter


def front_to_back(path: str, indices: set[int], size: Size) -> dict[int, torch.Tensor]:
    """Decode every frame, count, and resize the wanted ones in float."""
    found, converter = {}, Converter()
    with av.open(path) as container:
        stream: Any = container.streams.best("video")
        for index, frame in enumerate(container.decode(stream)):
            if index in indices:
                pixels = torch.from_numpy(converter.pixels(frame).copy()).permute(2, 0, 1)
                resized = interpolate(pixels[None].float(), size)
                found[index] = resized[0].clamp(0, 255).round().byte()
            if len(found) == len(indices):
                break
    return found


def as_frames(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    return torch.from_numpy(np.array(output)).permute(2, 0, 1)[None]


def differences(frames: torch.Tensor, expected: list[torch.Tensor]) -> tuple[float, float, float]:
    """The mean difference, the worst frame's mean, and the worst value's."""
    means, worst = [], 0.0
    for frame, right in zip(frames, expected, strict=True):
        difference = (frame.float() - right).abs_()
        means.append(float(difference.mean()))
        worst = max(worst, float(difference.max()))
    return sum(means) / len(means), max(means), worst

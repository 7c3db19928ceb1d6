"""An image as a tensor, for a host that decodes with torchcodec or torchvision."""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable

import numpy as np
import torch

from qwen_vl_safe._images import jpeg_kernel
from qwen_vl_safe.hosts.media.images import WholeImage

Decoder = Callable[[str], torch.Tensor]  # from a path or base64 text to upright RGB, channels first


def decode_as(hosts_decoder: Decoder, file: WholeImage) -> torch.Tensor:
    plain = file.plain
    if plain and not plain.may_be_turned() and _kernel_matches(hosts_decoder):
        pixels = np.empty((*plain.size, 3), np.uint8)
        if plain.decode_into(pixels):
            return torch.from_numpy(pixels).permute(2, 0, 1)  # those libraries' own layout
    return hosts_decoder(file.path or _as_text(file.data))


@functools.cache
def _kernel_matches(decoder: Decoder) -> bool:
    return jpeg_kernel.matches(lambda data: decoder(_as_text(data)).permute(1, 2, 0).numpy())


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()

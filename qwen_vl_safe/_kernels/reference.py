"""Resizing by public calls to torch and Pillow, which define the right answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._runtime.threads import serial_torch

if TYPE_CHECKING:
    import torch

Still = Image.Image | Pixels  # an RGB image, or its pixels with a fourth channel or without


def interpolate(images: torch.Tensor, size: Size, mode: str = "bicubic") -> torch.Tensor:
    import torch

    resized: torch.Tensor = torch.nn.functional.interpolate(
        images, size=tuple(size), mode=mode, align_corners=False, antialias=True
    )
    return resized


def unrounded(pixels: Pixels, size: Size) -> NDArray[np.float32]:
    """torch's float resize, as channel x height x width."""
    import torch

    planes = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))
    with serial_torch():
        return interpolate(planes[None], size)[0].numpy()


class PillowImages:
    def resize(self, still: Still, size: Size) -> Image.Image:
        image = still if isinstance(still, Image.Image) else Image.fromarray(still[..., :3])
        return image.resize((size.width, size.height), Image.Resampling.BICUBIC)

    def resize_to_pixels(self, still: Still, size: Size) -> Pixels:
        return np.asarray(self.resize(still, size))


class TorchFrames:
    def resize_into(self, pixels: Pixels, out: NDArray[Any]) -> None:
        size = Size(*out.shape[1:])
        if pixels.shape[:2] == size:
            np.copyto(out, pixels.transpose(2, 0, 1)[:3])
            return
        for channel in range(3):  # one at a time, to hold a third of the floats
            (plane,) = unrounded(pixels[..., channel, None], size)
            np.rint(plane.clip(0, 255, out=plane), out=out[channel], casting="unsafe")


class EightBit:
    """torch's 8-bit resize, for images and frames alike: a few times as fast, but not exact."""

    def resize(self, still: Still, size: Size) -> Image.Image:
        return Image.fromarray(self.resize_to_pixels(still, size)[..., :3])

    def resize_to_pixels(self, still: Still, size: Size) -> Pixels:
        return self._resized(np.asarray(still), size)

    def resize_into(self, pixels: Pixels, out: NDArray[Any]) -> None:
        np.copyto(out, self._resized(pixels, Size(*out.shape[1:])).transpose(2, 0, 1)[:3])

    @staticmethod
    def _resized(pixels: Pixels, size: Size) -> Pixels:
        import torch

        if pixels.shape[:2] == size:
            return pixels
        packed = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        with serial_torch():
            return interpolate(packed[None].permute(0, 3, 1, 2), size)[0].permute(1, 2, 0).numpy()

"""Chooses, from the options and the self-tests, what resizes a job's images and frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._kernels.reference import EightBit, PillowImages, Still, TorchFrames
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe.options import Options

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.resize import ImageKernel


class ImageResizer(Protocol):
    """Resizes RGB images as Pillow does. Safe on any number of threads."""

    def resize(self, still: Still, size: Size) -> Image.Image:
        """The resized image, which is always a new object."""

    def resize_to_pixels(self, still: Still, size: Size) -> Pixels:
        """The resized pixels, for reading only. A fourth channel, if any, means nothing."""


class FrameResizer(Protocol):
    """Resizes video frames as torchvision does. Safe on any number of threads."""

    def resize_into(self, pixels: Pixels, out: NDArray[Any]) -> None:
        """``out`` is 3 x height x width, of uint8 or float32, and gets whole numbers."""


# The kernels beat the 8-bit resize, so where they serve, resize="fast" uses them too.
def image_resizer(options: Options) -> ImageResizer:
    return image_kernel(options) or (EightBit() if options.resize == "fast" else PillowImages())


def frame_resizer(options: Options) -> FrameResizer:
    return _frame_kernel(options) or (EightBit() if options.resize == "fast" else TorchFrames())


def describe_resizing(options: Options) -> str:
    """One line that says what does the resizing, and why."""
    if reason := (why_unavailable() if options.kernels else "the kernels are turned off"):
        return f"torch and Pillow: {reason}"
    from qwen_vl_safe._kernels.resize import fastest_instruction_set

    kernels = f"compiled kernels ({fastest_instruction_set()})"
    images = kernels if image_kernel(options) else "Pillow (no kernel matches this build)"
    frames = kernels if _frame_kernel(options) else "torch (no kernel matches this build)"
    if images == frames:
        return f"{kernels} for images and video"
    return f"{images} for images, {frames} for video"


def image_kernel(options: Options) -> ImageKernel | None:
    if not options.kernels or why_unavailable():
        return None
    from qwen_vl_safe._kernels.resize import fastest_instruction_set, matching_image_kernel

    return matching_image_kernel(fastest_instruction_set())


def _frame_kernel(options: Options) -> FrameResizer | None:
    if not options.kernels or why_unavailable():
        return None
    from qwen_vl_safe._kernels.resize import fastest_instruction_set, matching_frame_kernel

    return matching_frame_kernel(fastest_instruction_set())

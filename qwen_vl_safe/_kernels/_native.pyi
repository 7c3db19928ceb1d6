"""The C extension, built from ``csrc``. Bad arguments raise TypeError or ValueError.

Pictures are height x width x channel. A source holds uint8 in 3 or 4 channels, with any strides. A
target is planar (a transposed 3 x height x width array of uint8 or float32) or else RGBX (4 packed
bytes a pixel). A fourth channel means nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LONGEST_SIDE: int

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, fastest first."""

def resize_as_pillow(
    instruction_set: str,
    source: NDArray[np.uint8],
    target: NDArray[Any],
    band: tuple[int, int, int, int],
    down_first: bool,
    /,
) -> None:
    """``band`` is the source's top row and its whole picture's height, and then the target's."""

def resize_as_torch(
    instruction_set: str,
    source: NDArray[np.uint8],
    target: NDArray[Any],
    unfused_block: int,
    rounded: bool,
    /,
) -> None:
    """The target must be planar. ``csrc/kernels.h`` explains ``unfused_block``."""

def write_patches(
    frames: NDArray[np.uint8],
    table: NDArray[np.float32],
    shape: tuple[int, int, int],
    target: NDArray[np.float32],
    /,
) -> None:
    """``shape`` is the patch size, the merge size and the temporal patch size."""

def decode_jpeg(
    data: bytes,
    start: int,
    size: tuple[int, int],
    luma: tuple[bytes, bytes, bytes],
    cb: tuple[bytes, bytes, bytes],
    cr: tuple[bytes, bytes, bytes],
    sampling: tuple[int, int],
    restart_interval: int,
    target: NDArray[np.uint8],
    down_first: bool,
    /,
) -> bool:
    """The scan from ``start``, at the target's size. False if it declines: see ``csrc/jpeg.h``."""

def decode_base64(text: str, /) -> bytes | None:
    """Whole groups of four digits. None if there is anything else in it, even padding."""

def arrow_pixels(schema: object, array: object, /) -> tuple[int, int]:
    """The address and number of the RGBX pixels behind a pair of Arrow capsules."""

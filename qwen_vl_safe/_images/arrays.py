"""An array or tensor as an image."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from qwen_vl_safe.errors import InvalidElementError


def from_array(array: Any) -> Image.Image:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    values = np.asarray(array)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4) and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, 2)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))
    if not is_picture or not values.size or values.dtype.kind not in "buif":
        raise InvalidElementError(
            f"an array must hold numbers as HW, HWC or CHW, not {values.dtype} {values.shape}"
        )
    if values.dtype == np.uint16:
        values = values / 257
    elif values.dtype.kind in "bf" and values.max() <= 1:
        values = values * 255.0
    if values.dtype != np.uint8:
        if not 0 <= values.min() <= values.max() <= 255:
            raise InvalidElementError("an array's values must lie in 0 to 255, or in 0.0 to 1.0")
        values = np.rint(values).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(values))

"""Decodes a JPEG once, by a decoder that notices damage as it goes.

Pillow notices none. So a baseline colour file goes to the kernel, and any other to ``libjpeg``.
Both give Pillow's pixels, and both decline a file at its first irregularity. That is only a
suspicion: ``jpeg_damage`` then says whether it is damage, and where, and Pillow decodes the file.

libjpeg accepts a code that leads past the end of a block, which the kernel and FFmpeg do not. Where
a decoder that damage has put out of step falls back into step, such a code is the only trace. To
have FFmpeg read the file as well takes over half as long again, so ``_needs_ffmpeg`` rations that.
"""

from __future__ import annotations

import functools
import io
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from qwen_vl_safe._formats.jpeg import refines_detail, walk
from qwen_vl_safe._image import jpeg_damage, libjpeg
from qwen_vl_safe._image.jpeg_scans import has_bad_codes
from qwen_vl_safe._image.salvage import Salvage
from qwen_vl_safe._kernels import jpeg as jpeg_kernel
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels
from qwen_vl_safe._runtime.threads import map_in_threads

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.resize import ImageKernel

JPEG_FORMATS = ("JPEG", "MPO")  # Pillow's names

_logger = logging.getLogger("qwen_vl_safe")


class Jpeg:
    """A file, and what decoding it has shown so far. It must be within the job's limits.

    A method that gives None or False leaves the decoding to Pillow.
    """

    def __init__(self, data: bytes, job: Job, threads: int = 1) -> None:
        self.data, self._job, self._threads = data, job, threads
        self._has_kernels = job.options.kernels and not why_unavailable()
        self._is_regular: bool | None = None  # until a decoder has read the scans
        self._warning = ""

    @functools.cached_property
    def baseline(self) -> jpeg_kernel.BaselineJpeg | None:
        return jpeg_kernel.baseline_jpeg(self.data)

    def suits_kernel(self) -> bool:
        return self._for_kernel() is not None

    def rgb_size(self) -> Size | None:
        """The stored size, if it is a file that ``decode_into`` takes."""
        if self.baseline is not None:
            return self.baseline.size
        header = Image.open(io.BytesIO(self.data))
        return None if header.mode == "CMYK" else _size_of(header)

    def decode_into(self, pixels: Pixels, orientation: Orientation = UPRIGHT) -> bool:
        """Fills an RGB or RGBX array, or a grey one from a grey file. Only RGBX can be turned."""
        if orientation != UPRIGHT:
            return self._decode_turned(pixels, orientation)
        if baseline := self._for_kernel():
            self._is_regular = baseline.decode_into(pixels)
            return self._is_regular
        return self._suits_libjpeg() and self._checked(
            partial(libjpeg.decode_into, self.data, pixels)
        )

    def decode(
        self, mode: str, stored: Size, orientation: Orientation = UPRIGHT
    ) -> Image.Image | None:
        """The picture, given the mode and size in which Pillow opens it."""
        if mode == "RGB" and self._has_kernels:
            from qwen_vl_safe._kernels.pillow_memory import filled_image

            fill = partial(self.decode_into, orientation=orientation)
            return filled_image(orientation.size(stored), fill)
        if orientation != UPRIGHT or not self._suits_libjpeg():
            return None
        return self._checked_image(partial(libjpeg.decode, self.data, mode, stored))

    def reduced(self, mode: str, stored: Size, size: Size) -> Image.Image | None:
        """The picture at a ``size`` that is a half, quarter or eighth of the stored one."""
        if self._is_regular is False:
            return None
        return self._checked_image(partial(libjpeg.decode_reduced, self.data, mode, stored, size))

    def resized(self, size: Size, kernel: ImageKernel) -> Image.Image | None:
        """What Pillow's ``resize`` gives, if the kernel can decode and resize it in one pass."""
        baseline = self._for_kernel()
        if baseline is None or max(size) > kernel.longest_side:
            return None
        from qwen_vl_safe._kernels.pillow_memory import filled_image

        down_first = kernel.down_first(baseline.size, size)
        image = filled_image(size, lambda pixels: baseline.resize_into(pixels, down_first))
        self._is_regular = image is not None
        return image

    def preload(self, header: Image.Image) -> None:
        """Gives its pixels to an image that Pillow has just opened on this file."""
        decoded = self.decode(header.mode, _size_of(header))
        if decoded is not None:
            header.im = decoded.im
            header.readonly = 0
            vars(header).update(tile=[], fp=None)  # as Pillow's own ``load`` leaves them

    def scan_damage(self) -> Salvage | None:
        """What can be saved, if the scans are damaged. They are read now, if they have not been."""
        if self._is_regular is None:
            self._read_scans()
        if self._is_regular:
            return None
        return jpeg_damage.verify(self.data, self._job.deadline, self._warning)

    def _read_scans(self) -> None:
        size = _size_of(Image.open(io.BytesIO(self.data)))
        self._checked(partial(libjpeg.read_scans, self.data, size))

    def _for_kernel(self) -> jpeg_kernel.BaselineJpeg | None:
        if self._is_regular is not False and self._kernel_serves():
            return self.baseline
        return None

    def _kernel_serves(self) -> bool:
        return self._has_kernels and jpeg_kernel.matches_pillow()

    def _needs_ffmpeg(self) -> bool:
        """Without the kernel, too much damage of all kinds together would pass.

        Most of it is in the scans that refine a progressive file, so those files are read twice.
        """
        if is_thorough(self._job):
            return True
        return not self._kernel_serves() and refines_detail(self.data)

    def _suits_libjpeg(self) -> bool:
        return self._is_regular is not False and libjpeg.matches_pillow()

    def _decode_turned(self, rgbx: Pixels, orientation: Orientation) -> bool:
        stored = np.empty(orientation.undo(rgbx).shape, np.uint8)
        if not self.decode_into(stored):
            return False
        if self._has_kernels:
            from qwen_vl_safe._kernels.resize import copy_pixels

            copy_pixels(orientation.apply(stored), rgbx)
        else:  # NumPy is far quicker with a pixel as one number
            np.copyto(rgbx.view(np.uint32), orientation.apply(stored.view(np.uint32)))
        return True

    def _checked_image(self, decode: Callable[[], Image.Image]) -> Image.Image | None:
        images: list[Image.Image] = []
        return images[0] if self._checked(lambda: images.append(decode())) else None

    def _checked(self, run_libjpeg: Callable[[], None]) -> bool:
        """Runs libjpeg, with FFmpeg where that is needed, and says whether neither objects."""

        def libjpeg_accepts() -> bool:
            try:
                run_libjpeg()
            except libjpeg.JpegWarningError as warning:
                _logger.debug("a JPEG is examined, since libjpeg says: %s", warning)
                self._warning = str(warning)
                return False
            return True

        def ffmpeg_accepts() -> bool:
            return not has_bad_codes(self.data, walk(self.data).scans)

        checks = [libjpeg_accepts]
        if self._is_regular is None and self._needs_ffmpeg():
            checks.append(ffmpeg_accepts)
        self._is_regular = all(map_in_threads(lambda check: check(), checks, self._threads))
        return self._is_regular


def is_thorough(job: Job) -> bool:
    """Whether FFmpeg is to read every file that libjpeg does, for the few more that it finds."""
    return job.verifies_jpegs or job.options.max_damage == 0


def _size_of(image: Image.Image) -> Size:
    return Size(image.height, image.width)

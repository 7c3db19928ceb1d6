"""Decoded frames to mono floats at the model's rate, in blocks, by upstream's arithmetic."""

from __future__ import annotations

import math
from fractions import Fraction
from types import ModuleType

import av
import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.limits import check_sound
from qwen_vl_safe.errors import BackendUnavailableError
from qwen_vl_safe.options import Options

Samples = NDArray[np.float32]

_BLOCK_SAMPLES = 1 << 15
_LOUDEST = 1e4  # a float codec may pass 1 a little; only damage decodes to this much
_LARGEST_16_BIT = 32767 / 32768


def soxr() -> ModuleType:
    try:
        import soxr
    except ImportError as error:
        raise BackendUnavailableError("audio needs: pip install 'qwen-vl-safe[audio]'") from error
    module: ModuleType = soxr
    return module


def resampled_length(count: int, rate: float, new_rate: int) -> int:
    return math.ceil(count * (new_rate / rate))


class Mixdown:
    """Mixes the frames that lie in a range of positions, and fills the gaps with zeros.

    Each unbroken run of frames is resampled by itself. So the silence between two runs costs
    nothing until ``samples`` is called, by when too long a gap has been refused.
    """

    def __init__(
        self, start: int, stop: float, rates: tuple[int, int], clips: bool, options: Options
    ) -> None:
        self.start, self.stop = start, stop
        self.first = math.inf  # the position of the first sample that was taken
        self.end = start  # the position after the last sample that was taken
        self.spoilt = 0  # samples that were no numbers, or absurdly loud
        self._rates, self._clips, self._options = rates, clips, options
        self._runs: list[tuple[int, bytearray]] = []  # each with its place in the result
        self._queue: av.AudioFifo | None = None
        self._queued = 0

    def add(self, position: int, frame: av.AudioFrame) -> None:
        first, end = position, position + frame.samples
        if first < self.end:
            first = self.end
        if end > self.stop:
            end = int(self.stop)
        if end <= first:
            return
        if self._queue is None or position != self.end:
            self._begin_run(position, first)
            frame.time_base = Fraction(0)  # or the queue would check the later frames' timestamps
        assert self._queue is not None
        self._queue.write(frame)
        self._queued += end - first
        self.end = end
        if self._queued >= _BLOCK_SAMPLES:
            self._mix()

    def samples(self, end: int) -> Samples:
        """The samples from the range's start up to ``end``. Call ``finish`` first."""
        length = self._length(end)
        if len(self._runs) == 1 and self._runs[0][0] == 0:
            data = self._runs[0][1]
            data += bytes(max(0, 4 * length - len(data)))
            return np.frombuffer(data, np.float32, length)
        samples = np.zeros(length, np.float32)
        while self._runs:  # the zeros take no memory yet, and each run gives its own back
            at, data = self._runs.pop()
            del data[4 * max(0, length - at) :]
            while data:
                first = max(0, len(data) // 4 - _BLOCK_SAMPLES)
                samples[at + first : at + len(data) // 4] = np.frombuffer(data[4 * first :], "f4")
                del data[4 * first :]
        return samples

    def _length(self, end: int) -> int:
        length = resampled_length(end - self.start, *self._rates)
        check_sound(length, self._options)
        return length

    def _begin_run(self, position: int, first: int) -> None:
        self.finish()
        self.first = min(self.first, first)
        rate, new_rate = self._rates
        self._runs.append((round((first - self.start) * new_rate / rate), bytearray()))
        self._queue, self._unwanted = av.AudioFifo(), first - position
        self._resampler = None if rate == new_rate else soxr().ResampleStream(rate, new_rate, 1)

    def finish(self) -> None:
        """Mixes all that is still queued."""
        if self._queue is not None:
            self._mix()
            if self._resampler is not None:
                rest = self._resampler.resample_chunk(np.empty(0, np.float32), last=True)
                self._runs[-1][1].extend(rest.data)
        self._queue = None

    def _mix(self) -> None:
        assert self._queue is not None
        if (block := self._queue.read()) is None:
            return
        self._length(self.end)
        channels = _channels_of(block)[:, self._unwanted : self._unwanted + self._queued]
        self._unwanted = self._queued = 0
        is_float = block.format.name.startswith(("flt", "dbl"))
        if is_float and not (channels.min() > -_LOUDEST and channels.max() < _LOUDEST):
            is_sound = np.abs(channels) < _LOUDEST
            self.spoilt += int((~is_sound).any(axis=0).sum())
            channels = np.where(is_sound, channels, np.float32(0))
        if self._clips:
            channels = channels.clip(-1, _LARGEST_16_BIT)
        mono = _mean_of(channels)
        mono = mono if self._resampler is None else self._resampler.resample_chunk(mono)
        self._runs[-1][1].extend(mono.data)


def _mean_of(channels: Samples) -> Samples:
    """Several times faster than NumPy's mean of so few rows."""
    if len(channels) == 1:
        return np.ascontiguousarray(channels[0])
    mono: Samples = channels[0] + channels[1]
    for channel in channels[2:]:
        mono += channel
    mono /= len(channels)
    return mono


def _channels_of(block: av.AudioFrame) -> Samples:
    """The frame as channels x samples, in floats from -1 to 1."""
    values = block.to_ndarray()
    if block.format.is_packed:
        values = values.reshape(block.samples, -1).T
    with np.errstate(all="ignore"):  # what is no number is counted later
        floats = values.astype(np.float32, copy=False)
    if values.dtype.kind == "f":
        return floats
    full_scale = 1 << (8 * values.itemsize - 1)
    if values.dtype.kind == "u":
        floats -= full_scale
    floats *= 1 / full_scale
    return floats

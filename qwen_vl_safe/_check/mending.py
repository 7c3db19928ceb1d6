"""Writes ordinary, intact files for damaged media.

A video that is only cut keeps its own packets. Any other is encoded anew.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av
import numpy as np

from qwen_vl_safe._check.outputs import Draft, stopping_on_faults
from qwen_vl_safe._datasets.findings import Copy
from qwen_vl_safe._datasets.tasks import MediaTask
from qwen_vl_safe._formats import GAP_STEPS
from qwen_vl_safe._image.decode import Picture
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import frames_in, source_in, unwrap
from qwen_vl_safe._request.requests import Sampling, parse_time_range
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video import files
from qwen_vl_safe._video.concealing import as_stored, completed, donors, upright_picture
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe._video.sampling import by_index, counted_from_first_frame
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import DecodeError, MediaError, is_machine_fault, summary_of

if TYPE_CHECKING:
    import torch

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_]+")
_LONGEST_STEM = 40
_MOST_REORDERED = 16  # H.264's limit on how far a frame is stored from where it is shown
_BYTES_AT_ONCE = 128 << 20
_TICKS_A_SECOND = 90_000
_QUALITY = {"crf": "16", "preset": "veryfast"}


def mend(task: MediaTask, folder: str, job: Job) -> tuple[Any, list[Copy]]:
    """The source to use instead, and the changes that put it into the record."""
    source = source_in(task.part, task.kind)
    if isinstance(source, list):
        paths = _mend_frames(source, folder, job)
        mended = [paths.get(position, frame) for position, frame in enumerate(source)]
        return mended, [Copy((*task.address, position), path) for position, path in paths.items()]
    if task.kind == "image":
        path = _write_image(_locatable_picture(source, job), source, folder)
    elif frames_in(unwrap(source)) is not None or frames_in_folder(source, job.options) is not None:
        raise DecodeError("a frame is damaged; list the frames in the record to have it replaced")
    else:
        write = partial(_write_intact_video, source, parse_time_range(task.part), job)
        path = _store(source, folder, ".mp4", write)
    return path, [Copy(task.address, path)]


def _mend_frames(frames: list[Any], folder: str, job: Job) -> dict[int, str]:
    """Writes what loading puts in the place of each damaged frame."""
    unreadable, cut = set(), set()
    for position, frame in enumerate(frames):
        try:
            if _locatable_picture(frame, job).salvage is not None:
                cut.add(position)
        except MediaError:  # loading has reported it
            unreadable.add(position)
    if len(unreadable) == len(frames):
        raise DecodeError("no intact copy can be made, since none of its frames is sound")
    paths = {}
    for position, donor in donors(len(frames), unreadable, cut).items():
        source, picture = frames[donor], upright_picture(frames[donor], job)
        if position in cut:
            source = frames[position]
            picture = completed(upright_picture(source, job), picture)
        paths[position] = _write_image(picture, source, folder)
    return paths


def _locatable_picture(source: Any, job: Job) -> Picture:
    """Refuses damage at an unknown place, whose wrong pixels a copy would hide for good."""
    picture = upright_picture(source, job)
    if picture.salvage is not None and not picture.salvage.is_located:
        raise DecodeError(f"no intact copy can be made ({picture.damage})")
    return picture


def _write_image(picture: Picture, source: Any, folder: str) -> str:
    """The copy keeps the stored orientation and the EXIF tag, so that boxes still fit it."""
    image = as_stored(picture)
    save = partial(image.save, format="PNG", exif=image.info.get("exif"))
    return _store(source, folder, ".png", save)


def _store(source: Any, folder: str, suffix: str, write: Callable[[Path], object]) -> str:
    """Stores a copy under a safe name.

    The name has only letters and digits from the original's, and a hash of the new content.

    So it cannot lead out of the folder, and a file of the same name is the same file.
    """
    stem = _NOT_IN_NAMES.sub("_", Path(describe(source)).stem).strip("_")[:_LONGEST_STEM]
    with stopping_on_faults(f"writing to {folder}"), closing(Draft(Path(folder))) as draft:
        write(draft.path)
        digest = hashlib.sha256()
        with draft.path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        draft.commit(target := Path(folder, f"{stem}-{digest.hexdigest()[:20]}{suffix}"))
    return str(target)


def _write_intact_video(source: Any, time_range: Sampling, job: Job, target: Path) -> None:
    with files.VideoFile(source, job) as video:
        timeline, _ = video.inspect(files.every_frame)
        if counted_from_first_frame(time_range, timeline, job.options) != time_range:
            raise DecodeError(
                "no intact copy can be made, since its picture starts after its sound, "
                "and the time range could name other footage in a copy"
            )
        good = int(timeline.lost.argmax()) if timeline.lost.any() else len(timeline)
        if timeline.truncated and good and good >= len(timeline) - _MOST_REORDERED:
            try:
                with _as_decode_error():
                    _copy_packets(source, target, good, job)
                if _is_intact_start_of(video, good, target, job):
                    return
            except MediaError:  # MP4 cannot hold this codec or these timestamps
                target.unlink(missing_ok=True)
        with _as_decode_error():
            _encode(video, timeline, target, job)


@contextmanager
def _as_decode_error() -> Iterator[None]:
    """FFmpeg's refusal of the content is the record's fault, and a failure of the disk is not."""
    try:
        yield
    except (av.FFmpegError, ValueError, TypeError) as error:
        if isinstance(error, (MediaError, OSError)) or is_machine_fault(error):
            raise
        raise DecodeError(f"no intact copy can be made ({summary_of(error)})") from error


def _copy_packets(source: Any, target: Path, frames: int, job: Job) -> None:
    """Keeps the longest run of packets that shows at most ``frames`` frames, with no gap."""
    with keeping_interrupts(), open_source(source, job.options, job.deadline) as blob:
        with open_container(blob.cursor()) as container:
            stamps: list[Any] = [
                p.pts for p in container.demux(video=0) if p.size and not p.is_discard
            ]
        if None in stamps:
            raise DecodeError("its packets have no times")
        latest, shown = np.maximum.accumulate(stamps), np.sort(stamps)
        whole = np.flatnonzero((latest == shown)[:frames])
        # The frames shown just before the last one may have been stored after the cut.
        step = np.median(np.diff(shown)) if len(shown) > 1 else 0
        gaps = np.flatnonzero(np.diff(shown) > GAP_STEPS * step)
        late_gaps = gaps[gaps >= len(shown) - _MOST_REORDERED]
        whole = whole[whole <= late_gaps[0]] if len(late_gaps) else whole
        if not len(whole):
            raise DecodeError("it has no stretch of intact frames")
        with (
            open_container(blob.cursor()) as container,
            av.open(str(target), "w", "mp4") as out,
        ):
            picture = container.streams.video[0]
            sounds = [s for s in container.streams.audio if s.codec_context.name == "aac"]
            copies = {s.index: out.add_stream_from_template(s, True) for s in (picture, *sounds)}
            left = int(whole[-1]) + 1
            for packet in container.demux(picture, *sounds):
                if packet.size and not packet.is_corrupt:
                    left -= packet.stream.index == picture.index and not packet.is_discard
                    packet.stream = copies[packet.stream.index]
                    out.mux(packet)
                if not left:
                    break


def _is_intact_start_of(video: files.VideoFile, good: int, target: Path, job: Job) -> bool:
    import torch

    with files.VideoFile(str(target), job) as copy:
        timeline, _ = copy.inspect(files.every_frame)
        if timeline.truncated or timeline.lost.any():
            return False
        ends = [0, len(timeline) - 1]
        is_long_enough = good - _MOST_REORDERED <= len(timeline) <= good
        return is_long_enough and torch.equal(_read(copy, ends, job), _read(video, ends, job))


def _read(video: files.VideoFile, indices: list[int], job: Job) -> torch.Tensor:
    return video.load(partial(by_index, indices=indices, options=job.options))[0].frames


def _encode(video: files.VideoFile, timeline: Timeline, target: Path, job: Job) -> None:
    """Every frame keeps its time. A damaged one shows its nearest intact neighbour."""
    height, width = video.frame_size()
    rate = Fraction(timeline.fps).limit_denominator(1001)
    tick = Fraction(1, _TICKS_A_SECOND) if timeline.is_variable_rate else 1 / rate
    at_once = max(1, _BYTES_AT_ONCE // (3 * height * width))
    with av.open(str(target), "w", "mp4") as out:
        stream = out.add_stream("h264", rate, _QUALITY)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.time_base = height, width, tick
        encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        encoder.thread_count = job.threads
        pts = -1
        for first in range(0, len(timeline), at_once):
            indices = list(range(first, min(first + at_once, len(timeline))))
            for index, pixels in zip(indices, _read(video, indices, job), strict=True):
                frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy())
                timed = round(timeline.seconds[index] / tick) if timeline.is_variable_rate else 0
                pts = max(pts + 1, timed)
                frame.pts, frame.time_base = pts, tick
                out.mux(stream.encode(frame))
        out.mux(stream.encode())

"""What several commands share: their arguments, and the display of counts and progress."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from qwen_vl_safe._frameworks.known import RULES

_PART_FLAGS = {
    "fps": (float, "frames to sample each second (default: 2)"),
    "nframes": (int, "frames to sample in all, instead of --fps"),
    "max_frames": (int, "the most frames to sample from a video"),
    "min_pixels": (int, "enlarge an image or frame that has fewer pixels"),
    "max_pixels": (int, "shrink an image or frame that has more pixels"),
    "video_start": (float, "start of the time range, in seconds"),
    "video_end": (float, "end of the time range, in seconds"),
}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_patch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patch-size",
        type=positive_int,
        default=14,
        metavar="N",
        help="14 for Qwen2-VL and Qwen2.5-VL (default), 16 for Qwen3-VL",
    )


def add_part_flags(parser: argparse.ArgumentParser) -> None:
    add_patch_size(parser)
    for key, (kind, text) in _PART_FLAGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=kind, metavar="N", help=text)


def add_trainer_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    # ``--hosts`` is the name that ``run`` has for this flag.
    parser.add_argument(
        "--for",
        "--hosts",
        dest="trainer",
        choices=RULES,
        metavar="TRAINER",
        help=f"{purpose}: {', '.join(RULES)}",
    )
    parser.add_argument(
        "--config",
        metavar="YAML",
        help="read the limits on pixels, frames and tokens from this training YAML",
    )
    parser.add_argument(
        "--processor",
        metavar="DIR",
        help="apply the chat template and count tokens with the processor saved here",
    )
    parser.add_argument(
        "--use-audio-in-video",
        action="store_true",
        default=None,
        help="load the sound of each video too, as for an Omni model",
    )


def part_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(arguments, key, None) for key in (*_PART_FLAGS, "use_audio_in_video")}
    return {key: value for key, value in given.items() if value is not None}


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def counted_media(count: int) -> str:
    return counted(count, "image or video", "images and videos")


class Progress:
    def __init__(self, total: int, unit: str) -> None:
        from tqdm import tqdm  # slow to import, and most commands show no progress

        self._total = total
        self._bar = tqdm(
            total=total,
            unit=unit,
            miniters=0,
            smoothing=0,  # the moving average leaves out every spell in which nothing finished
            mininterval=0.1 if sys.stderr.isatty() else 15.0,
            maxinterval=60.0,
            bar_format="|{bar:24}| {n:,}/{total:,} {unit}, {remaining} left{postfix}",
        )

    def show(self, done: int, note: str = "") -> None:
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
        if done >= self._total:
            self._bar.close()

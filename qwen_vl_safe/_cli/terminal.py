"""What several commands share: their arguments, and the display of progress."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from tqdm import tqdm

_HOSTS = ("swift", "llamafactory", "verl", "transformers", "qwen-vl-finetune", "ovis", "lerobot")
_PART_FLAGS = {
    "fps": (float, "frames to sample each second (default: 2)"),
    "nframes": (int, "frames to sample in all, instead of --fps"),
    "max_frames": (int, "most frames to sample"),
    "min_pixels": (int, "fewest pixels in a frame"),
    "max_pixels": (int, "most pixels in a frame"),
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
        help="14 for Qwen2-VL and Qwen2.5-VL (default), 16 for Qwen3-VL",
    )


def add_part_flags(parser: argparse.ArgumentParser) -> None:
    add_patch_size(parser)
    for key, (kind, text) in _PART_FLAGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=kind, help=text)


def add_trainer_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    # ``run`` and ``install`` call them hosts.
    parser.add_argument("--for", "--hosts", dest="host", choices=_HOSTS, help=purpose)
    parser.add_argument(
        "--config", metavar="YAML", help="the trainer's training YAML, from which budgets are read"
    )
    parser.add_argument(
        "--processor", metavar="DIR", help="render and count records with this saved processor"
    )


def part_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key in _PART_FLAGS if (value := getattr(arguments, key)) is not None}


class Progress:
    def __init__(self, total: int, unit: str) -> None:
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

"""The entry point. Exit codes: 0 all is well, 1 bad media or records, 2 wrong usage or setup."""

from __future__ import annotations

import argparse
import importlib
import io
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from qwen_vl_safe import __version__
from qwen_vl_safe.errors import MediaError, VisionError

# Each command, with the arguments of an example.
_COMMANDS = {
    "run": "--skip --ledger ledger -- python train.py",
    "check": "train.jsonl --html train.html --write-clean clean.jsonl",
    "report": "ledger",
    "preview": "train.jsonl --record 3",
    "doctor": "",
    "bench": "clip.mp4 photo.jpg",
    "cache": "--clear /scratch/clips",
}
_HELP_COLUMNS = 78
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qwen-vl-safe",
        description="Load, inspect and check images, video and sound for Qwen models.",
        epilog="Loading options come from the QWEN_VL_SAFE_* environment variables.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    words = sys.argv[1:] if argv is None else argv
    for name in _commands_needed_for(words):
        command = importlib.import_module(f"qwen_vl_safe._cli.{name}")
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=textwrap.fill(command.__doc__ or "", _HELP_COLUMNS),
            epilog=f"Example: qwen-vl-safe {name} {_COMMANDS[name]}".rstrip(),
            # A wrapped example could not be pasted into a shell.
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    _outlive_readers()
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names can be in any encoding
    try:
        return int(arguments.execute(arguments))
    except VisionError as error:
        print(f"qwen-vl-safe: {type(error).__name__}: {error}", file=sys.stderr)
        return 1 if isinstance(error, MediaError) else 2
    except KeyboardInterrupt:
        print("\nqwen-vl-safe: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _commands_needed_for(words: Sequence[str]) -> Sequence[str]:
    """Importing the other commands would take longer than most of them need for their work."""
    if words and words[0] in _COMMANDS:
        return words[:1]
    return list(_COMMANDS)


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _outlive_readers() -> None:
    """When ``head`` has seen enough, the command still writes its files and gives its verdict."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            stream.flush()
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, text)

"""Run a command in which `import qwen_vl_utils` gives this package."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.hosts.adoption import environment_with_shim

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell reports them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND ...")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise RequestError("name a command, as in: qwen-vl-safe run -- torchrun train.py")
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        # The command takes this process over, so its exit code and signals need no relaying.
        os.execvpe(command[0], command, environment_with_shim(os.environ))
    except OSError as error:
        print(f"qwen-vl-safe: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE

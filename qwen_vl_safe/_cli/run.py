"""Run a trainer or script unchanged, with its images and video loaded by this package."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys

from qwen_vl_safe._frameworks.install import framework_names, set_skipping, variables_for
from qwen_vl_safe._frameworks.known import ADAPTERS
from qwen_vl_safe._ledger.run_ledger import LEDGER_VARIABLE, note_start
from qwen_vl_safe._loader.nesting import SKIP_VARIABLE
from qwen_vl_safe._skipping.settings import RATE_VARIABLE
from qwen_vl_safe.errors import RequestError

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell reports them
# On Windows, exec starts another process and ends this one at once with exit code 0.
_CAN_REPLACE_PROCESS = os.name == "posix"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ledger",
        metavar="DIR",
        help=f"log repairs, skips and refusals in this folder (default: ${LEDGER_VARIABLE})",
    )
    parser.add_argument(
        "--hosts",
        default="all",
        metavar="A,B",
        help=f"the frameworks to adapt (default: all): {', '.join(ADAPTERS)}",
    )
    parser.add_argument(
        "--skip",
        action="store_true",
        help=f"in a training DataLoader, replace records that cannot load (or {SKIP_VARIABLE}=1)",
    )
    parser.add_argument(
        "--skip-always",
        action="store_true",
        help=f"replace them in every DataLoader, even in inference (or {SKIP_VARIABLE}=always)",
    )
    parser.add_argument(
        "--max-failure-rate",
        metavar="SHARE",
        help=f"with --skip, the share of records that may fail (default: ${RATE_VARIABLE} or 0.05)",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND ...",
        help="your usual command, such as: -- torchrun train.py",
    )


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise RequestError("name a command, as in: qwen-vl-safe run -- torchrun train.py")
    frameworks = framework_names(name.strip() for name in arguments.hosts.split(","))
    environment = {**os.environ, **variables_for(frameworks, os.environ)}
    if arguments.max_failure_rate is not None:
        environment[RATE_VARIABLE] = arguments.max_failure_rate
    set_skipping(environment, "always" if arguments.skip_always else arguments.skip)
    if arguments.max_failure_rate is not None and SKIP_VARIABLE not in environment:
        raise RequestError("--max-failure-rate needs --skip")
    if ledger := arguments.ledger or os.environ.get(LEDGER_VARIABLE):
        # The path is absolute, since the command may change its folder.
        environment[LEDGER_VARIABLE] = str(note_start(ledger, frameworks))
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        if not _CAN_REPLACE_PROCESS:
            return _wait_for(command, environment)
        # The command takes this process over, so its exit code and signals need no relaying.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"qwen-vl-safe: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    program = shutil.which(command[0]) or command[0]  # Windows itself would miss a .bat or .cmd
    # The console sends Ctrl-C to the command too, and the command decides when to end. The
    # handler is set first, since Ctrl-C may come before Popen returns. It is not SIG_IGN, which
    # a command can inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call([program, *command[1:]], env=environment)

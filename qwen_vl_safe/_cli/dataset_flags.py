"""The flags by which ``check`` and ``preview`` are told how to read a dataset."""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import wraps

from qwen_vl_safe.errors import MediaError, RequestError, summary_of

USUAL_PATCH_SIZE = 14  # upstream's default


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root",
        action="append",
        help="the folder, zip or tar archive, or URL prefix that relative media paths start from",
    )
    parser.add_argument(
        "--convert",
        metavar="MODULE:FUNCTION",
        help="a function that gives a record in a known layout for each row",
    )


def root_in(arguments: argparse.Namespace) -> str | None:
    roots: list[str] = arguments.root or []
    if len(roots) > 1:
        raise RequestError(
            "--root can be given only once. To give each dataset its own, list them in a mix: a "
            "YAML file with `datasets: [{path: a.jsonl, root: a}, {path: b.jsonl, root: b.zip}]`"
        )
    return next(iter(roots), None)


def converter_in(arguments: argparse.Namespace) -> Callable[[object], object] | None:
    name: str | None = arguments.convert
    if name is None:
        return None
    function = _imported(name)

    @wraps(function)
    def convert(row: object) -> object:
        try:
            return function(row)
        except MediaError:
            raise
        except Exception as error:  # a traceback's exit code would say that a record is bad
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RequestError(
                f"--convert {name} failed with {summary_of(error)}, at line {frame.lineno} of "
                f"{frame.filename}. To refuse a record, raise qwen_vl_safe.InvalidElementError"
            ) from error

    return convert


def _imported(name: str) -> Callable[[object], object]:
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise RequestError(f"--convert takes MODULE:FUNCTION, not {name!r}")
    # It comes last, so that a file there cannot take the place of a library, here or in a worker.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: Callable[[object], object] = pkgutil.resolve_name(
            f"{module.removesuffix('.py')}:{attribute}"
        )
    except Exception as error:  # the user's module may raise anything
        raise RequestError(f"cannot import {name}: {summary_of(error)}") from error
    if not callable(function):
        raise RequestError(f"--convert {name} is not a function")
    return function

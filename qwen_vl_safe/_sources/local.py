"""Files on this machine."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from qwen_vl_safe._sources.blob import Blob, FileBlob
from qwen_vl_safe._sources.names import permitted_path
from qwen_vl_safe.errors import (
    DecodeError,
    InvalidElementError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    with_cause_weighed,
)
from qwen_vl_safe.options import Options


def path_of(name: str) -> str:
    """A name is tried as written first, since "%20" or a backslash can be part of a real one."""
    if name.startswith("file://"):
        path = name.removeprefix("file://")
        local = path[len("localhost") :] if path.startswith("localhost/") else path
        spellings = [path, unquote(local, errors="surrogateescape")]
    elif name.startswith("file:"):
        path = name.removeprefix("file:")
        spellings = [name, path, unquote(path, errors="surrogateescape")]
    elif "\\" in name:
        spellings = [name]
    else:
        return name
    usual = spellings[-1]
    return next(filter(os.path.exists, [*spellings, usual.replace("\\", "/")]), usual)


def open_file(path: str, options: Options) -> Blob:
    with translating(path):
        path = permitted_path(path, options)
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode):
            return FileBlob(open(path, "rb", buffering=0), path)
    if stat.S_ISDIR(mode):
        raise DecodeError("it is a folder, not a file; only a video can be one, with images in it")
    raise DecodeError("it is a pipe, socket or device, not a regular file")


@contextmanager
def translating(path: str) -> Iterator[None]:
    try:
        yield
    except VisionError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        broken = " (it is a broken link)" if os.path.islink(path) else ""
        raise MediaNotFoundError(f"no such file{broken}") from error
    except PermissionError as error:
        raise DecodeError("no permission to read it") from error
    except OSError as error:
        if is_machine_fault(error):
            raise
        failure = DecodeError(f"it cannot be opened: {error.strerror}")
        raise with_cause_weighed(failure, error) from error
    except ValueError as error:
        if is_machine_fault(error):
            raise
        raise InvalidElementError(f"not a valid path: {error}") from error

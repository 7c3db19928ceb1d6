"""Files on this machine."""

from __future__ import annotations

import os
import stat
from urllib.parse import unquote

from qwen_vl_safe._sources.access import permitted_path
from qwen_vl_safe._sources.blob import Blob, FileBlob
from qwen_vl_safe.errors import (
    DecodeError,
    InvalidElementError,
    MediaNotFoundError,
    is_machine_fault,
)
from qwen_vl_safe.options import Options

_FILE_SCHEME = "file://"


def path_of(name: str) -> str:
    """A ``file://`` name is tried as written first, since "%20" can be part of a real name."""
    if not name.startswith(_FILE_SCHEME):
        return name
    literal = name.removeprefix(_FILE_SCHEME)
    if os.path.exists(literal):
        return literal
    path = literal[len("localhost") :] if literal.startswith("localhost/") else literal
    return unquote(path, errors="surrogateescape")


def open_file(path: str, options: Options) -> Blob:
    try:
        path = permitted_path(path, options)
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode):
            return FileBlob(open(path, "rb", buffering=0), path)
    except (FileNotFoundError, NotADirectoryError) as error:
        broken = " (it is a broken link)" if os.path.islink(path) else ""
        raise MediaNotFoundError(f"no such file{broken}") from error
    except PermissionError as error:
        raise DecodeError("no permission to read it") from error
    except OSError as error:
        if is_machine_fault(error):
            raise
        raise DecodeError(f"it cannot be opened: {error.strerror}") from error
    except ValueError as error:
        if type(error) not in (ValueError, UnicodeEncodeError):  # ours pass through
            raise
        raise InvalidElementError(f"not a valid path: {error}") from error
    if stat.S_ISDIR(mode):
        raise DecodeError("it is a folder, not a file; give a video's frames as a list")
    raise DecodeError("it is a pipe, socket or device, not a regular file")

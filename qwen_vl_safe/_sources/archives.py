"""A member of a local tar or zip, named as fsspec names it: ``tar://member::path``.

fsspec lists the whole archive for each member. Here the list is kept from call to call.
"""

from __future__ import annotations

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from typing import IO, NamedTuple

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob, Cursor, MemoryBlob
from qwen_vl_safe._sources.download import chunks_of, spool
from qwen_vl_safe._sources.names import is_remote
from qwen_vl_safe.errors import (
    DownloadError,
    LimitError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options

_MEMBER_URL = re.compile(r"(tar|zip)://(.+?)::(.+)", re.DOTALL)
_BYTES_PER_MEMBER = 600
# RuntimeError: a zip's member is encrypted, or compressed in a way that Python lacks.
_BAD_ARCHIVE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


class Member(NamedTuple):
    format: str
    name: str
    archive: str


def member_in(url: str) -> Member | None:
    found = _MEMBER_URL.fullmatch(url)
    if found is None or is_remote(found[3]) or "::" in found[3]:
        return None
    return Member(found[1], found[2].strip("/"), local.path_of(found[3]))


class _Archive:
    """Its list of members. It reads through a cursor, and so holds no descriptor when idle."""

    def __init__(self, format_name: str, blob: Blob) -> None:
        self.cursor = Cursor(blob)
        self._zip, self._tar = None, None
        if format_name == "zip":
            self._zip = zipfile.ZipFile(self.cursor)
            self.members = len(self._zip.infolist())
        else:
            self._tar = tarfile.open(fileobj=self.cursor)  # noqa: SIM115
            self._tar_members = {each.name.strip("/"): each for each in self._tar}
            self.members = len(self._tar_members)

    def open(self, name: str) -> IO[bytes]:
        if self._zip is not None:
            return self._zip.open(name)
        assert self._tar is not None
        if (file := self._tar.extractfile(self._tar_members[name])) is None:
            raise KeyError(name)  # a folder
        return file


_ARCHIVES: BoundedCache[_Archive] = BoundedCache(most_entries=64, most_bytes=128 << 20)


def open_member(member: Member, options: Options, deadline: Deadline) -> Blob:
    if options.allowed_hosts is not None or options.allowed_folders is not None:
        raise LimitError("a chained URL cannot be held to allowed_hosts or allowed_folders")
    with local.open_file(os.path.expanduser(member.archive), options) as blob:
        key, archive = (member.format, blob.identity()), None
        try:
            archive = _ARCHIVES.take(key) or _Archive(member.format, blob)
            archive.cursor.blob = blob
            with archive.open(member.name) as file:
                return spool(chunks_of(file), None, options, deadline)
        except KeyError:
            raise MediaNotFoundError("the archive has no such member") from None
        except _BAD_ARCHIVE as error:
            if isinstance(error, VisionError) or is_machine_fault(error):
                raise
            archive = None
            raise DownloadError(f"the archive cannot be read ({summary_of(error)})") from error
        finally:
            if archive is not None:
                archive.cursor.blob = MemoryBlob(b"")
                _ARCHIVES.put(key, archive, archive.members * _BYTES_PER_MEMBER)

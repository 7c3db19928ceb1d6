"""A member of a local tar or zip, named as fsspec names it: ``tar://member::path``.

fsspec lists the whole archive for each member. Here the list is kept from call to call, in 12 bytes
for each member: a hash of its name, and the offset of its header. Names can share a hash, so the
header is read again to confirm the name.
"""

from __future__ import annotations

import lzma
import os
import posixpath
import re
import struct
import sys
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

import numpy as np

from qwen_vl_safe._formats import zip as zip_format
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob, DeferringCursor, MemoryBlob
from qwen_vl_safe._sources.download import chunks_of, sole_use_of, spooled
from qwen_vl_safe._sources.names import describe, is_remote
from qwen_vl_safe.errors import (
    DownloadError,
    LimitError,
    MediaError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options

_MEMBER_URL = re.compile(r"(tar|zip)://(.+?)::(.+)", re.DOTALL)
_LEADING_DOTS = re.compile(r"^(?:\.?/)+")
_MOST_LISTED_BYTES, _BYTES_PER_LISTING = 90_000_000, 1000
_DECOMPRESSOR_BYTES = 8 << 20  # what xz takes by default; gzip takes far less
_MOST_LINKS = 8
# RuntimeError: a zip's member is compressed in a way that Python lacks.
_BAD_ARCHIVE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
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
    return Member(found[1], _plain(found[2]), local.path_of(found[3]))


def _plain(name: str) -> str:
    """``tar -cf all.tar .`` puts ``./`` before each name, and a record does not."""
    return _LEADING_DOTS.sub("", name).rstrip("/")


def open_member(member: Member, options: Options, deadline: Deadline) -> Blob:
    opener = _zip_member if member.format == "zip" else _tar_member
    with _archive_of(member, options) as blob, opener(blob, member, deadline) as file:
        return spooled(chunks_of(file), None, options, deadline)


def names_in(folder: Member, options: Options, deadline: Deadline) -> set[str]:
    """What ``os.listdir`` would give. It is empty for a member that is no folder."""
    with _archive_of(folder, options) as blob:
        archive = (_ZipNames if folder.format == "zip" else _TarStream)(blob, deadline)

        def parents() -> Iterator[tuple[str, int]]:
            return ((posixpath.dirname(_plain(name)), at) for name, at in archive.members())

        listing = _listing_of(blob, folder, deadline, parents, "folders")
        offsets = listing.candidates(folder.name)[::-1]
        paths = [posixpath.split(_plain(name)) for at in offsets for name in archive.names_at(at)]
        names = {name for parent, name in paths if parent == folder.name}
        if names and listing.damage is not None:  # its other files may lie past the damage
            raise DownloadError(f"the archive cannot be read to its end ({listing.damage})")
        return names


@contextmanager
def _archive_of(member: Member, options: Options) -> Iterator[Blob]:
    if options.allowed_hosts is not None or options.allowed_folders is not None:
        raise LimitError("a chained URL cannot be checked against allowed_hosts or allowed_folders")
    with local.open_file(os.path.expanduser(member.archive), options) as blob:
        try:
            yield blob
        except _BAD_ARCHIVE as error:
            if isinstance(error, VisionError) or is_machine_fault(error):
                raise
            raise DownloadError(f"the archive cannot be read ({summary_of(error)})") from error


class _Listing:
    """Where the members' headers are, up to any place at which the archive is cut or damaged."""

    def __init__(self, members: Iterator[tuple[str, int]]) -> None:
        hashes, offsets = array("I"), array("q")
        self.damage: str | None = None
        try:
            for name, offset in members:
                hashes.append(_hash_of(_plain(name)))
                offsets.append(offset)
        except _BAD_ARCHIVE as error:
            if isinstance(error, VisionError) or is_machine_fault(error):
                raise
            self.damage = summary_of(error)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._offsets = np.asarray(hashes)[order], np.asarray(offsets)[order]
        self.size_bytes = self._hashes.nbytes + self._offsets.nbytes + _BYTES_PER_LISTING

    def candidates(self, name: str) -> list[int]:
        """The members that may have this name. The last comes first, since it is the newest."""
        wanted = np.uint32(_hash_of(name))
        first, stop = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        offsets: list[int] = self._offsets[first:stop].tolist()
        return offsets[::-1]

    def absence(self) -> MediaError:
        if self.damage is None:
            return MediaNotFoundError("the archive has no such member")
        return DownloadError(f"the archive cannot be read as far as this member ({self.damage})")


def _hash_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="backslashreplace"))


_LISTINGS: BoundedCache[_Listing] = BoundedCache(most_entries=20_000, most_bytes=_MOST_LISTED_BYTES)


def _listing_of(
    blob: Blob,
    member: Member,
    deadline: Deadline,
    members: Callable[[], Iterator[tuple[str, int]]],
    by: str = "names",
) -> _Listing:
    key = (member.format, by, blob.identity())
    if (listing := _LISTINGS.get(key)) is not None:
        return listing
    with sole_use_of(sys.intern(member.archive), deadline):  # one thread lists it for all
        if (listing := _LISTINGS.get(key)) is None:
            listing = _Listing(members())
            if listing.size_bytes > _MOST_LISTED_BYTES:
                warn_once(
                    f"{describe(member.archive)} has too many members for their list to be kept, "
                    "so it is listed again for each; split it into several archives"
                )
            _LISTINGS.put(key, listing, listing.size_bytes)
    return listing


class _ZipNames:
    def __init__(self, blob: Blob, deadline: Deadline) -> None:
        self._blob, self._deadline = blob, deadline
        self._directory = zip_format.directory_of(blob)

    def members(self) -> Iterator[tuple[str, int]]:
        if self._directory is not None:
            yield from zip_format.central_names(self._blob, self._directory, self._deadline)
        else:
            yield from zip_format.local_names(self._blob, self._deadline)
            raise EOFError("it is cut short")

    def entry_at(self, offset: int) -> zip_format.ZipMember:
        shift = self._directory.shift if self._directory else 0
        return zip_format.entry_at(self._blob, offset, shift, self._deadline)

    def names_at(self, offset: int) -> list[str]:
        return self.entry_at(offset).names


@contextmanager
def _zip_member(blob: Blob, member: Member, deadline: Deadline) -> Iterator[IO[bytes]]:
    archive = _ZipNames(blob, deadline)
    listing = _listing_of(blob, member, deadline, archive.members)
    for offset in listing.candidates(member.name):
        entry = archive.entry_at(offset)
        if member.name in (_plain(name) for name in entry.names if not name.endswith("/")):
            break
    else:
        raise listing.absence()
    if entry.is_encrypted:
        raise zipfile.BadZipFile("the member is encrypted")
    (cursor := blob.cursor()).seek(entry.data_start)
    with zipfile.ZipExtFile(cursor, "r", entry.info) as file:
        yield cast("IO[bytes]", file)


class _TarStream:
    """A tar's bytes, decompressed if need be. It holds no descriptor when idle."""

    def __init__(self, blob: Blob, deadline: Deadline) -> None:
        # tarfile takes any OSError for a sign of another format.
        self.cursor = DeferringCursor(blob, deadline, "reading the archive")
        try:
            self._tar = tarfile.open(fileobj=self.cursor)  # noqa: SIM115
        finally:
            self.cursor.raise_failure()
        self._file = cast("IO[bytes]", self._tar.fileobj)
        self.is_compressed = self._tar.fileobj is not self.cursor

    def members(self) -> Iterator[tuple[str, int]]:
        try:
            tar = self.at(0)
            while (info := tar.next()) is not None:
                vars(tar)["members"].clear()  # it would keep them all
                yield info.name, info.offset
        finally:
            self.cursor.raise_failure()
        if self._file.tell() < tar.offset + tarfile.BLOCKSIZE:
            raise EOFError("it is cut short")

    def names_at(self, offset: int) -> list[str]:
        try:
            info = self.at(offset).next()
        finally:
            self.cursor.raise_failure()
        return [] if info is None else [info.name]

    def at(self, offset: int) -> tarfile.TarFile:
        """The archive as if it began with the member whose header is here."""
        self._file.seek(offset)
        return tarfile.TarFile(fileobj=self._file)


# A compressed tar can only be read onwards. So its place is kept, for members that come in order.
_DECOMPRESSORS: BoundedCache[_TarStream] = BoundedCache(most_entries=16, most_bytes=128 << 20)


@contextmanager
def _tar_member(blob: Blob, member: Member, deadline: Deadline) -> Iterator[IO[bytes]]:
    stream = _DECOMPRESSORS.take(blob.identity()) or _TarStream(blob, deadline)
    stream.cursor.blob, stream.cursor.deadline = blob, deadline
    try:
        listing = _listing_of(blob, member, deadline, stream.members)
        with _find_in_tar(stream, listing, member.name) as file:
            yield file
    finally:
        stream.cursor.raise_failure()
    if stream.is_compressed:
        stream.cursor.blob = MemoryBlob(b"")
        _DECOMPRESSORS.put(blob.identity(), stream, _DECOMPRESSOR_BYTES)


def _find_in_tar(stream: _TarStream, listing: _Listing, name: str) -> IO[bytes]:
    for _ in range(_MOST_LINKS):
        for tar in map(stream.at, listing.candidates(name)):
            if (info := tar.next()) is not None and _plain(info.name) == name:
                break
        else:
            raise listing.absence()
        if not (info.islnk() or info.issym()):
            if (file := tar.extractfile(info)) is None:  # a folder
                break
            return file
        folder = posixpath.dirname(info.name) if info.issym() else ""
        name = _plain(posixpath.normpath(posixpath.join(folder, info.linkname)))
    raise MediaNotFoundError("the archive has no such member")

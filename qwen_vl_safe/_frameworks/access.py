"""Holds a framework's own loaders to ``allowed_hosts`` and ``allowed_folders``.

Checking a name is not enough: the framework would follow a redirect, a playlist or one of FFmpeg's
own protocols. So under an allow-list we open the source, and hand over a plain local file.
Without one, nothing is changed.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from qwen_vl_safe._frameworks.sources import is_http
from qwen_vl_safe._loader import nesting
from qwen_vl_safe.options import default_options

if TYPE_CHECKING:
    from qwen_vl_safe._request.job import Job
    from qwen_vl_safe._request.kinds import Kind

_Value = TypeVar("_Value")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,5}\Z")


class Reads(NamedTuple):
    """The argument from which a framework's own function would read media."""

    parameter: str
    kind: Kind
    by_fsspec: bool = False  # it opens a store's URL with fsspec, and with tokens of its own
    resolve: Callable[[str], str] = str  # the name that it would really open


def has_allow_list() -> bool:
    item = nesting.open_item()
    options = default_options() if item is None else item.job.options
    return options.allowed_hosts is not None or options.allowed_folders is not None


def vetted(source: object, kind: Kind, files: ExitStack) -> object:
    """What to hand over in the source's place. A download is deleted when ``files`` is closed."""
    return vetted_for(Reads("", kind), source, files)


def vetted_for(reads: Reads, source: object, files: ExitStack) -> object:
    if not has_allow_list():
        return source
    if isinstance(source, (list, tuple)):
        return [vetted_for(reads, each, files) for each in source]
    if isinstance(source, dict) and source.get("bytes") is None and source.get("path"):
        found = _vetted_name(reads, source["path"])
        return {**source, "bytes" if isinstance(found, bytes) else "path": found}
    if not isinstance(source, (str, os.PathLike)):
        _refuse_a_playlist(source.get("bytes") if isinstance(source, dict) else source, reads.kind)
        return source
    name = os.fsdecode(source)
    found = _vetted_name(reads, name)
    return files.enter_context(private_file(found, name)) if isinstance(found, bytes) else found


def _refuse_a_playlist(content: object, kind: Kind) -> None:
    from qwen_vl_safe._formats.sniffing import refuse_non_media
    from qwen_vl_safe._sources.blob import MemoryBlob

    if isinstance(content, bytes) and kind != "image":
        _as_item(kind, content, lambda _: refuse_non_media(MemoryBlob(content)))


def _vetted_name(reads: Reads, given: str) -> str | bytes:
    """A name that is safe to open, or the content of one that may not be."""
    from qwen_vl_safe._formats.sniffing import refuse_non_media
    from qwen_vl_safe._sources import local, names
    from qwen_vl_safe._sources.resolve import open_source

    name = reads.resolve(given)

    def vet(job: Job) -> str | bytes:
        is_remote = names.is_remote(name)
        if is_remote and reads.by_fsspec and not is_http(name.lower()):
            from qwen_vl_safe._sources.filesystems import check_url

            check_url(name, job.options)
            return name
        with open_source(name, job.options, job.deadline) as blob:
            refuse_non_media(blob)
            if is_remote or names.is_inline(name):
                return blob.read()
        return os.path.realpath(local.path_of(name))

    return _as_item(reads.kind, name, vet)


def check_next_request(url: str) -> None:
    """For a downloader that tells of each redirect, and sends its requests with ``requests``."""
    if not has_allow_list():
        return
    import requests

    from qwen_vl_safe._sources.names import check_host

    as_sent = requests.Request("GET", url).prepare().url or url
    _as_item("image", url, lambda job: check_host(as_sent, job.options))


def _as_item(kind: Kind, source: str | bytes, work: Callable[[Job], _Value]) -> _Value:
    """Names the source in an error, and records the refusal. It counts as no load."""
    from qwen_vl_safe._loader.handlers import Item
    from qwen_vl_safe._loader.making import make_loader
    from qwen_vl_safe._runtime.signals import keeping_interrupts

    loader = make_loader()
    with keeping_interrupts(), loader.single(Item(kind, {kind: source}), loader.job(1)) as opened:
        return work(opened[0])


@contextmanager
def private_file(content: bytes, source: str) -> Iterator[str]:
    """A temporary file that ``allowed_folders`` admits, since the framework may call us with it."""
    from qwen_vl_safe._sources.names import OWN_FILES

    suffix = _SUFFIX.search(source.partition("?")[0])  # some decoders go by it
    with tempfile.TemporaryDirectory(prefix="qwen-vl-safe-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(os.path.realpath(folder), f"media{suffix[0] if suffix else ''}")
        with open(path, "wb") as file:
            file.write(content)
        OWN_FILES.add(path)
        try:
            yield path
        finally:
            OWN_FILES.discard(path)

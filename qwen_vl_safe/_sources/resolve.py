"""Opens a source, whatever its form."""

from __future__ import annotations

from typing import Any

from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob, MemoryBlob
from qwen_vl_safe._sources.download import with_retries
from qwen_vl_safe._sources.forms import inline_bytes, is_inline, is_remote
from qwen_vl_safe._sources.streams import copy_stream
from qwen_vl_safe.errors import InvalidElementError
from qwen_vl_safe.options import Options


def open_source(source: Any, options: Options, deadline: Deadline) -> Blob:
    source = unwrap(source)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return MemoryBlob(bytes(source))
    if hasattr(source, "read"):
        return copy_stream(source, options, deadline)
    if not isinstance(source, str) or not source:
        raise InvalidElementError("expected a path, URL, base64 text, bytes or a file object")
    if is_inline(source):
        return MemoryBlob(inline_bytes(source))
    if not is_remote(source):
        return local.open_file(local.path_of(source), options)
    # Imported here: requests is slow to load, and most runs never need it.
    from qwen_vl_safe._sources import filesystems, http

    if not source.lower().startswith(("http://", "https://")):
        return filesystems.download(source, options, deadline)
    client = http.Client(source, options, deadline)

    def attempt() -> Blob:
        with client.answer() as response:
            return client.body(response)

    return with_retries(attempt, deadline)

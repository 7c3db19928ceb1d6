"""The web address of an object on the Hugging Face Hub or in Alibaba's OSS.

The drivers for these two learn a file's size by listing its whole folder, which takes hundreds of
calls in a large one, and then keep that listing however stale it gets. Both stores serve plain
HTTP, where each answer tells the size and the version. So the driver supplies only the endpoint and
the credentials.
"""

from __future__ import annotations

import functools
from typing import Any

from qwen_vl_safe._sources.http_client import Address

_SIGNED_FOR_S = 7 * 24 * 3600  # a video may be kept open; the signature stays in this process


def web_address(filesystem: Any, path: str) -> Address | None:
    """The object's address on the Hub or in OSS; None for any other driver.

    A subclass counts as another driver, since it may read in a way of its own.
    """
    driver = (type(filesystem).__module__.partition(".")[0], type(filesystem).__name__)
    if driver == ("huggingface_hub", "HfFileSystem"):
        return _on_the_hub(filesystem, path)
    if driver == ("ossfs", "OSSFileSystem") and hasattr(filesystem, "_get_bucket"):
        return _in_oss(filesystem, path)
    return None


def _on_the_hub(filesystem: Any, path: str) -> Address | None:
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if constants.HF_HUB_OFFLINE:  # the driver refuses, and says why
        return None
    file = _hub_driver(filesystem.endpoint, filesystem.token).resolve_path(path)
    if not getattr(file, "path_in_repo", None):  # such as a file in a bucket
        return None
    url = hf_hub_url(
        file.repo_id,
        file.path_in_repo,
        repo_type=file.repo_type,
        revision=file.revision,
        endpoint=filesystem.endpoint,
    )
    headers = build_hf_headers(token=filesystem.token)
    return Address(url, headers, has_credentials="authorization" in map(str.lower, headers))


@functools.lru_cache(maxsize=8)
def _hub_driver(endpoint: str, token: str | bool | None) -> Any:
    """A driver asks once whether a repository exists, but fsspec makes a driver for each thread."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=endpoint, token=token)


def _in_oss(filesystem: Any, path: str) -> Address | None:
    bucket, key = filesystem.split_path(path)
    if not key:
        return None
    # Without this header, OSS ignores a range that ends past the object.
    headers = {"x-oss-range-behavior": "standard"}
    signer = filesystem._get_bucket(bucket)
    url = signer.sign_url("GET", key, _SIGNED_FOR_S, headers=dict(headers))
    return Address(url, headers, has_credentials=True)

"""``s3://``, ``hdfs://`` and every other scheme that fsspec knows."""

from __future__ import annotations

import threading
from concurrent import futures
from typing import Any

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.access import check_host, permitted_path
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import PassingFaultError, chunks_of, spool, with_retries
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    InvalidElementError,
    LimitError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options


def download(url: str, options: Options, deadline: Deadline) -> Blob:
    """Runs on a thread of its own, since fsspec has no timeout that all its drivers honour."""
    outcome: futures.Future[Blob] = futures.Future()

    def work() -> None:
        try:
            outcome.set_result(with_retries(lambda: _attempt(url, options, deadline), deadline))
        except Exception as error:  # handed to the waiting thread
            outcome.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(deadline.remaining())
    if not outcome.done():
        raise deadline.error("downloading")
    return outcome.result()


def _attempt(url: str, options: Options, deadline: Deadline) -> Blob:
    try:
        filesystem, path = _locate(url, options)
        with filesystem.open(path, "rb") as file:
            return spool(chunks_of(file), getattr(file, "size", None), options, deadline)
    except (VisionError, PassingFaultError):
        raise
    except FileNotFoundError as error:
        raise MediaNotFoundError("no such object") from error
    except (ConnectionError, TimeoutError) as error:
        raise PassingFaultError(summary_of(error)) from error
    except ImportError as error:
        raise BackendUnavailableError(
            f"{url.partition(':')[0]}:// sources need fsspec and its driver for them "
            f"(pip install fsspec; for s3://, s3fs too): {error}"
        ) from error
    except Exception as error:  # each driver has error types of its own
        if is_machine_fault(error):
            raise
        raise DownloadError(summary_of(error)) from error


def _locate(url: str, options: Options) -> tuple[Any, str]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    scheme = url.partition(":")[0]
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise InvalidElementError(f"the scheme {scheme}:// is not known")
    restricted = options.allowed_hosts is not None or options.allowed_folders is not None
    if restricted and "::" in url:
        raise LimitError("a chained URL cannot be held to allowed_hosts or allowed_folders")
    if issubclass(fsspec.get_filesystem_class(scheme), LocalFileSystem):
        filesystem, path = fsspec.core.url_to_fs(url)
        return filesystem, permitted_path(path, options)
    check_host(url, options)
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem, path

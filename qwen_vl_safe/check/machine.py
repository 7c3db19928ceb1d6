"""Ends a scan with a message when the machine, and not a record, is at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of


class ScanStoppedError(VisionError, OSError):
    """Memory, disk or descriptors ran out, or a file of the scan's own failed."""


@contextmanager
def stopping_on_faults(doing: str, any_os_error: bool = True) -> Iterator[None]:
    try:
        yield
    except ScanStoppedError:
        raise
    except Exception as error:
        is_raw = isinstance(error, OSError) and not isinstance(error, VisionError)
        if not (is_machine_fault(error) or (is_raw and any_os_error)):
            raise
        raise ScanStoppedError(
            f"the check stopped while {doing}, and no record is to blame ({summary_of(error)})"
        ) from error

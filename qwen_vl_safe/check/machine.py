"""Ends a scan with a message when the machine, and not a record, is at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of


class ScanStoppedError(VisionError, OSError):
    """Memory, disk or descriptors ran out, or a file of the scan's own failed."""


@contextmanager
def stopping_on_faults(doing: str) -> Iterator[None]:
    try:
        yield
    except VisionError:
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or is_machine_fault(error)):
            raise
        raise stopped(doing, error) from error


def stopped(doing: str, error: BaseException) -> ScanStoppedError:
    return ScanStoppedError(
        f"the check stopped while {doing}, and no record is to blame ({summary_of(error)})"
    )

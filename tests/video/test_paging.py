"""Faulting the output in ahead of use changes its pages, never its content."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from qwen_vl_safe._video import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the advice is Linux's")


def output():
    return np.empty((8, 3, 1001, 703), np.float32)


def refuses_huge_pages(array):
    middle, inside = array[4].ctypes.data, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if "-" in first:
            low, high = (int(each, 16) for each in first.split("-"))
            inside = low <= middle < high
        elif inside and first == "VmFlags:":
            return "nh" in rest
    raise AssertionError("the array is not mapped")


def test_content_stays():
    array = output()
    array[:] = (values := np.arange(703))
    pager = paging.Pager(array)
    for slot in range(len(array)):
        pager.fault_in(slot)
    assert (array == values).all()


def test_only_the_asked_frame_becomes_resident():
    if paging._madvise()(0, 0, paging._POPULATE) != 0:
        pytest.skip("this kernel cannot populate pages")
    array, process = output(), psutil.Process()
    before = process.memory_info().rss
    paging.Pager(array).fault_in(3)
    assert 0.7 < (process.memory_info().rss - before) / array[3].nbytes < 2


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
@pytest.mark.parametrize(
    ("milliseconds", "gives_up"),
    [([2] * 8, False), ([2, 22, 2, 22, 2, 22], False), ([22] * 2, True), ([2] * 7 + [40], True)],
)
def test_huge_pages_are_given_up_once_they_lose_clearly(monkeypatch, milliseconds, gives_up):
    array, costs = output(), iter(milliseconds)
    monkeypatch.setattr(paging, "_small_page_s_per_byte", lambda: 0.008 / array[0].nbytes)
    monkeypatch.setattr(paging, "_populate", lambda _: next(costs) / 1000)
    pager = paging.Pager(array)
    for slot in range(len(milliseconds)):
        pager.fault_in(slot)
    assert refuses_huge_pages(array) == gives_up

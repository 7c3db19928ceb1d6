"""A record that hangs or crashes its worker costs one finding, and the check goes on."""

import json
import os
import signal

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._runtime.processes import Child
from tests.support.server import stall


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "kind", "timeout_s", "depth"),
    # The timeout must outlast a new worker's first imports, or it comes before the request does.
    [
        (signal.SIGSTOP, "MediaTimeoutError", 5, "load"),
        (signal.SIGSEGV, "DecodeError", 300, "load"),
        (signal.SIGSEGV, "DecodeError", 300, "quick"),
    ],
)
def test_a_hang_or_a_segfault_is_one_finding(
    folder, server, monkeypatch, number, kind, timeout_s, depth
):
    busy, send = [], Child.send

    def noting(child, *arguments):
        busy.append(child._process.pid)
        send(child, *arguments)

    def strike(handler):
        os.kill(busy[-1], number)
        stall(handler)

    monkeypatch.setattr(Child, "send", noting)
    sources = ["media/good.jpg", server.url("/a", strike), "media/absent.jpg"]
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps({"image": each}) + "\n" for each in sources))
    options = safe.Options(timeout_s=timeout_s)
    findings = list(safe.check_dataset(path, depth=depth, workers=1, options=options))
    assert [(each.record, each.kind) for each in findings] == [(1, kind), (2, "MediaNotFoundError")]
    assert "worker" in findings[0].detail

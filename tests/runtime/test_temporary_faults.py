"""A temporary fault leaves nothing behind, and a signal handler's exception gets out."""

import ctypes
import errno
import functools
import os
import pickle
import signal
import threading

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe.errors import is_temporary, noting_temporary_faults
from tests.support import temporary_faults
from tests.support.calls import image, video
from tests.support.server import reply, reset, stall


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return temporary_faults.make_sources(tmp_path_factory.mktemp("temporary_faults"))


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("fault", temporary_faults.FAULTS)
@pytest.mark.parametrize("name", ["mp4", "mkv", "ts", "frames", "members"])
def test_a_slice_of_the_campaign(sources, tmp_path, name, fault, cached):
    tried, problems = temporary_faults.campaign(
        sources[name],
        temporary_faults.FAULTS[fault],
        tmp_path / "cache" if cached else None,
        most_points=100 if fault == "EIO" else 12,
    )
    assert tried and not problems


@pytest.mark.parametrize(
    ("answer", "temporary"),
    [
        *((reply(status), True) for status in (429, 500, 503, 522)),
        *((reply(status), False) for status in (403, 404, 501)),
        (reset, True),
        (stall, True),
        (reply(body=b"no image"), False),
    ],
)
def test_an_error_says_whether_it_is_temporary_even_when_pickled(
    server, monkeypatch, answer, temporary
):
    monkeypatch.setattr("qwen_vl_safe._sources.download.sleep", lambda _: None)
    with pytest.raises(safe.MediaError) as raised:
        image(server.url("/a", answer), {"timeout_s": 0.5 if answer is stall else 60})
    copy = pickle.loads(pickle.dumps(raised.value))
    assert is_temporary(raised.value) == is_temporary(copy) == temporary


def test_a_replacement_for_a_frame_that_failed_once_is_not_cached(sources, tmp_path, monkeypatch):
    frames, options, pread = sources["frames"], {"cache_dir": tmp_path}, os.pread

    def failing(descriptor, count, offset):
        if os.path.samestat(os.fstat(descriptor), frames[2].stat()) and count < 100:
            raise OSError(errno.EIO, "Input/output error")
        return pread(descriptor, count, offset)

    with monkeypatch.context() as patch, noting_temporary_faults() as faults:
        patch.setattr(os, "pread", failing)
        assert video(frames, options).kinds == ["frames_replaced"] and faults
    assert not video(frames, options).repairs


def ring(kind, *_):
    raise kind("the alarm rang")


def ring_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise ValueError("the alarm rang")


@pytest.mark.parametrize("handler", [functools.partial(ring, TimeoutError), ring_once])
def test_a_signal_during_a_download_is_not_taken_for_the_servers_fault(server, handler):
    def interrupting(request):
        signal.pthread_kill(main_thread, signal.SIGUSR1)
        stall(request)

    main_thread, before = threading.get_ident(), signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises((TimeoutError, ValueError), match="^the alarm rang$"):
            image(server.url("/a", interrupting))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_that_c_code_has_set_stays():
    """torch does so for SIGTERM in a DataLoader worker, over the one that the worker inherits."""
    calls = []
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: calls.append(1))
    try:
        ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN))
        with keeping_interrupts():
            signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        assert not calls and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)

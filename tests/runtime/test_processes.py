"""Workers, forks, threads, and the killable child."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import processes
from qwen_vl_safe._video.backends import isolated
from tests.support.barcode import codes_of
from tests.support.calls import ROOT, chat, checksum, video
from tests.support.libraries import backend_works

BUILTINS = {
    safe.VisionError: Exception,
    safe.RequestError: ValueError,
    safe.BackendUnavailableError: Exception,
    safe.TooManyFailuresError: Exception,
    safe.MediaError: Exception,
    safe.InvalidElementError: ValueError,
    safe.MediaNotFoundError: FileNotFoundError,
    safe.EmptyVideoError: ValueError,
    safe.DecodeError: OSError,
    safe.DownloadError: OSError,
    safe.LimitError: ValueError,
    safe.MediaTimeoutError: TimeoutError,
}


class Calls:
    def __init__(self, call):
        self.call = call

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return self.call()


@pytest.mark.parametrize("kind", BUILTINS)
def test_errors_survive_pickle_and_a_worker(kind):
    def fail():
        raise kind("a.mp4: the cause")

    copy = pickle.loads(pickle.dumps(kind("a.mp4: the cause")))
    assert (type(copy), str(copy)) == (kind, "a.mp4: the cause") and isinstance(
        copy, BUILTINS[kind]
    )
    batches = iter(DataLoader(Calls(fail), num_workers=1))
    with pytest.raises(kind, match="a.mp4: the cause") as raised:
        next(batches)
    batches._shutdown_workers()  # left to the garbage collector, this waits for five seconds
    assert type(raised.value) is kind


def test_a_raised_error_keeps_its_place_through_pickle():
    with pytest.raises(safe.MediaNotFoundError) as raised:
        safe.process_vision_info(chat({"video": "absent.mp4"}))
    assert (
        str(pickle.loads(pickle.dumps(raised.value)))
        == "absent.mp4 (conversation 0, message 0, part 0): no such file"
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_reading_in_the_parent_and_then_in_workers(videos, method):
    modes = [{}, {"threads": 3}, {"isolate": True}]
    calls = [partial(checksum, videos("plain.mp4"), mode) for mode in modes]
    expected = {call() for call in calls}
    assert len(expected) == 1
    torch.ones(4000, 4000).sum()  # starts torch's own thread pool, which does not survive a fork
    with multiprocessing.get_context(method).Pool(1) as pool:  # its workers are daemons
        for call in calls:
            assert pool.apply_async(call).get(200) in expected
    if method == "fork":
        for call in calls:
            assert all(
                each in expected
                for each in DataLoader(Calls(call), None, num_workers=2, timeout=200)
            )


@pytest.mark.parametrize("isolate", [False, True])
def test_many_threads_get_the_same_bits(videos, isolate):
    before = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: video(videos("open_gop.mkv"), {"isolate": isolate}).frames, range(8))
        )
    assert (
        all(torch.equal(each, results[0]) for each in results) and torch.get_num_threads() == before
    )


@pytest.fixture
def signal_on_read(monkeypatch):
    """Sends the PyAV child a signal just as it is asked for frames.

    Any earlier would be a race: a child that is found dead before a request is simply replaced.
    """

    def arrange(number):
        send = processes.Child.send

        def sabotaged(child, message, deadline, doing, descriptor=None):
            if message[0] == "read" and doing.startswith("pyav"):
                victims.append(child._process.pid)
                os.kill(victims[-1], number)
            send(child, message, deadline, doing, descriptor)

        monkeypatch.setattr(processes.Child, "send", sabotaged)
        return victims

    victims = []
    return arrange


def test_a_hang_is_a_timeout(videos, signal_on_read):
    video(videos("plain.mp4"), {"isolate": True})
    victims = signal_on_read(signal.SIGSTOP)
    with pytest.raises(safe.MediaTimeoutError, match="pyav was reading"):
        video(videos("plain.mp4"), {"isolate": True, "timeout_s": 3})
    assert not psutil.pid_exists(victims[0])


def test_ctrl_c_spares_a_child_that_is_still_starting(videos, monkeypatch, request):
    """A trainer may catch Ctrl-C to finish its step, and the terminal sends it to children too."""
    start, started = processes.Child.__init__, []

    def interrupted(child, module):
        start(child, module)
        started.append(child._process.pid)
        os.kill(started[-1], signal.SIGINT)

    before = signal.signal(signal.SIGINT, lambda *_: None)  # a child would inherit SIG_IGN
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    isolated._POOL.clear()
    monkeypatch.setattr(processes.Child, "__init__", interrupted)
    loaded = video(videos("plain.mp4"), {"isolate": True})
    assert (len(started), loaded.kinds) == (1, [])
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_segfault_is_a_decode_error_or_a_fallback(videos, signal_on_read):
    signal_on_read(signal.SIGSEGV)
    with pytest.raises(safe.DecodeError, match="pyav: it crashed.*signal 11"):
        video(videos("plain.mp4"), {"isolate": True, "backends": "pyav"})
    if backend_works("decord"):
        loaded = video(videos("plain.mp4"), {"isolate": True})
        assert codes_of(loaded.frames) == loaded.indices and loaded.kinds == ["backend_fallback"]


def test_an_idle_child_that_died_is_replaced(videos):
    video(videos("plain.mp4"), {"isolate": True})
    for child in list(processes._CHILDREN):
        child._process.kill()
        child._process.wait()
    assert not video(videos("plain.mp4"), {"isolate": True}).repairs


@pytest.mark.slow
def test_no_child_outlives_a_killed_parent(videos):
    code = (
        "import sys, qwen_vl_safe as s\n"
        "s.fetch_video({'video': sys.argv[1]}, options=s.Options(isolate=True))\n"
        "print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, videos("plain.mp4")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
    ) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    for _ in range(300):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        threading.Event().wait(0.1)
    pytest.fail("the child is still running")


def test_a_child_near_the_end_of_its_idle_life_is_not_reused(videos, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_REUSE_BYTES", "0")
    isolated._POOL.clear()
    video(videos("plain.mp4"), {"isolate": True})
    before = processes.child_pids()
    video(videos("plain.mp4"), {"isolate": True})
    assert processes.child_pids() == before
    stale = isolated._POOL._idle["pyav"][0]
    stale._last_used -= processes._REUSE_WITHIN_S
    assert not video(videos("plain.mp4"), {"isolate": True}).repairs
    assert not psutil.pid_exists(stale._process.pid)


def test_an_idle_child_ends_by_itself(tmp_path, monkeypatch):
    (tmp_path / "impatient.py").write_text(
        "from qwen_vl_safe._runtime import processes\n"
        "processes._IDLE_LIFE_S = 0.2\n"
        "def serve(parent):\n"
        "    list(parent.requests())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = processes.Child("impatient")
    assert child._process.wait(60) == -signal.SIGALRM and not child.is_fresh()
    child.kill()

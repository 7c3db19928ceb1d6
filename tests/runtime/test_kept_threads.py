import multiprocessing
import threading
import time

import pytest

from qwen_vl_safe._runtime import kept_threads
from qwen_vl_safe._runtime.kept_threads import KeptThreads


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    while kept_threads._idle:
        kept_threads._idle.pop()[1].shutdown()


def threads_of(pool, count):
    """The threads of tasks that can end only if they all run at once."""
    barrier = threading.Barrier(count)

    def meet(_):
        barrier.wait(timeout=20)
        return threading.current_thread()

    return set(pool.map(meet, range(count)))


def threads_of_a_sample(cameras):
    with KeptThreads(max_workers=cameras) as pool:
        return threads_of(pool, cameras)


def test_the_next_pool_of_the_same_size_gets_the_same_threads():
    two, three = threads_of_a_sample(2), threads_of_a_sample(3)
    assert not two & three
    assert (threads_of_a_sample(2), threads_of_a_sample(3)) == (two, three)


def test_pools_that_are_open_at_once_share_no_thread():
    threads_of_a_sample(2)
    with KeptThreads(max_workers=2) as first, KeptThreads(max_workers=2) as second:
        assert not threads_of(first, 2) & threads_of(second, 2)
    with pytest.raises(RuntimeError, match="after shutdown"):
        first.submit(int)


def test_an_error_leaves_the_block_only_when_the_other_tasks_have_ended():
    with pytest.raises(ValueError, match="camera"), KeptThreads(max_workers=2) as pool:
        slow = pool.submit(time.sleep, 0.1)
        pool.submit(int, "camera").result()
    assert slow.done()
    assert len(threads_of_a_sample(2)) == 2


def test_the_threads_of_the_oldest_idle_pool_end():
    (oldest,) = threads_of_a_sample(1)
    for cameras in range(2, 2 + kept_threads._MOST_IDLE_POOLS):
        threads_of_a_sample(cameras)
    oldest.join(timeout=20)
    assert not oldest.is_alive()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own_and_ends():
    threads_of_a_sample(2)
    child = multiprocessing.get_context("fork").Process(target=threads_of_a_sample, args=(2,))
    child.start()
    child.join(timeout=30)
    child.kill()
    assert child.exitcode == 0

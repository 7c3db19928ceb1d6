"""A load leaves nothing that a forked child, such as a DataLoader's worker, would hang on."""

import pytest

from tests.support.calls import python


@pytest.mark.slow
def test_no_load_leaves_a_thread_or_an_ffmpeg_object():
    done = python("-m", "tests.support.leftovers")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]

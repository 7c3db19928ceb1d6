"""A quick slice of what `make soak` tries 2,000 times."""

import pytest

from tests.support.calls import python


@pytest.mark.slow
def test_forks_and_interrupts_in_the_middle_of_a_load():
    done = python("-m", "tests.support.races", 60)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]

"""Quick slices of the campaigns that `make fuzz` and `make soak` run in full."""

import pytest

from tests.support.calls import python


@pytest.mark.slow
def test_cuts_and_overwrites():
    done = python("-m", "tests.support.fuzz", 300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert all(outcome in done.stdout for outcome in ("loaded", "repaired", "DecodeError"))


@pytest.mark.slow
def test_damaged_files_give_the_intact_files_frames():
    done = python("-m", "tests.support.fuzz_pixels", 500)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@pytest.mark.slow
def test_damaged_sound_stays_in_its_place_and_reports_its_share():
    pytest.importorskip("soxr")
    done = python("-m", "tests.support.fuzz_sounds", 600)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@pytest.mark.slow
def test_few_damaged_jpegs_go_unreported():
    done = python("-m", "tests.support.fuzz_jpegs", 150)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@pytest.mark.slow
def test_nothing_grows_in_workers():
    done = python("-m", "tests.support.soak", 720)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]

import pytest

from tests.support import sounds


@pytest.fixture(scope="session")
def formats(shared_folder):
    """Twelve seconds of music in each format."""
    pytest.importorskip("soxr")
    return sounds.formats(shared_folder("formats"), seconds=12)

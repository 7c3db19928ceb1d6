import pytest

from tests.support.sounds import make_formats

SECONDS = 12


@pytest.fixture(scope="session")
def formats(tmp_path_factory):
    """The bytes of twelve seconds of music in each format, by name."""
    pytest.importorskip("soxr")
    folder = tmp_path_factory.mktemp("formats")
    return {name: (folder / name).read_bytes() for name in make_formats(folder, SECONDS)}

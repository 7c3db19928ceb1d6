import pytest

from qwen_vl_safe._sources import download


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(download, "sleep", (slept := []).append)
    return slept


@pytest.fixture
def s3(monkeypatch):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    store = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*store.get_host_and_port()))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs.S3FileSystem.clear_instance_cache()  # an earlier one knows an earlier endpoint
    yield s3fs.S3FileSystem()
    store.stop()

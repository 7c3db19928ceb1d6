import av
import pytest

from qwen_vl_safe._sources import download
from tests.support.encoding import FPS, N, encode


@pytest.fixture(scope="session")
def six_seconds(tmp_path_factory):
    encode(path := tmp_path_factory.mktemp("short") / "short.mp4", size=(320, 240), audio=N / FPS)
    return path


@pytest.fixture(scope="session", params=[{}, {"movflags": "faststart"}], ids=["plain", "faststart"])
def ten_minutes(six_seconds, tmp_path_factory, request):
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    with av.open(str(path), "w", container_options=request.param) as out:
        for number in range(600 * FPS // N):
            with av.open(str(six_seconds)) as clip:
                for source in clip.streams if not number else ():
                    out.add_stream_from_template(source)
                for packet in clip.demux():
                    if packet.size and 0 <= packet.pts * packet.time_base < N / FPS:
                        shift = round(number * N / FPS / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = out.streams[packet.stream.index]
                        out.mux(packet)
    return path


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

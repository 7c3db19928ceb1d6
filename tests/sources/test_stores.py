"""Each store through its real client library, against a fake on loopback."""

import io
import os
import shutil
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe.errors import is_temporary
from tests.support import stores
from tests.support.calls import image, video
from tests.support.server import Server, reply, stored

fsspec = pytest.importorskip("fsspec")

RANGE = {"video_start": 300, "video_end": 305, "nframes": 4}


@pytest.fixture(params=["hf", "oss"])
def store(request, server, monkeypatch):
    pytest.importorskip({"hf": "huggingface_hub", "oss": "ossfs"}[request.param])
    return {"hf": stores.Hub, "oss": stores.OSS}[request.param](server, monkeypatch)


def assert_loads(url, path, **keys):
    loaded = video(url, **keys)
    assert torch.equal(loaded.frames, video(path, **keys).frames) and not loaded.repairs


def test_a_video_costs_what_it_does_over_http(store, server, ten_minutes):
    video(server.url("/plain", stored(data := ten_minutes.read_bytes())), **RANGE)
    over_http, server.bytes_sent = server.bytes_sent, 0
    for number in range(2):
        assert_loads(store.put(f"{number}.mp4", data), ten_minutes, **RANGE)
    assert server.bytes_sent <= 2 * 1.2 * over_http and store.api_calls() <= 2


def test_images_absent_objects_and_limits(store, jpeg):
    url = store.put("0.jpg", jpeg())
    assert image(url)[0].size == (168, 112) and store.api_calls() <= 1
    assert image(url, {"allowed_hosts": url.split("/")[2]})[0].size == (168, 112)
    with pytest.raises(safe.LimitError, match="allowed_hosts"):
        image(url, {"allowed_hosts": "127.0.0.1"})
    with pytest.raises(safe.MediaNotFoundError):
        image(store.put("1.jpg", b"", reply(404)))


def test_an_object_that_is_replaced_while_it_is_open(store, server, ten_minutes):
    url = store.put("0.mp4", data := ten_minutes.read_bytes())
    with safe.open_video(url) as opened:
        store.put("0.mp4", data + b"x")
        with pytest.raises(safe.DownloadError, match="changed"):
            opened.read([7000])


def test_the_hubs_token_and_rate_limit(server, monkeypatch, jpeg, pauses, tmp_path):
    pytest.importorskip("huggingface_hub")
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other\n")
    monkeypatch.setenv("NETRC", str(netrc))
    limited = reply(429, RateLimit='"resolvers";r=0;t=8')
    url = stores.Hub(server, monkeypatch).put("0.jpg", jpeg(), limited)
    server.url("/api/datasets/me/clips", limited, reply(body=b'{"id": "me/clips"}'))
    monkeypatch.setattr("time.sleep", pauses.append)  # some releases of its client wait themselves
    assert image(url)[0].size == (168, 112) and len(pauses) == 2 and min(pauses) >= 8
    asked = server.requests["/datasets/me/clips/resolve/main/all/0.jpg"]
    assert {headers["Authorization"] for headers in asked} == {f"Bearer {stores.TOKEN}"}


def test_a_default_entry_in_netrc_replaces_no_credentials(
    store, server, monkeypatch, jpeg, tmp_path
):
    (netrc := tmp_path / "netrc").write_text("default login anonymous password me@example.com\n")
    monkeypatch.setenv("NETRC", str(netrc))
    assert image(store.put("0.jpg", jpeg()))[0].size == (168, 112)
    media = [seen for path, seen in server.requests.items() if path.endswith(".jpg")]
    sent = {headers["Authorization"] for seen in media for headers in seen}
    assert sent == {f"Bearer {stores.TOKEN}" if isinstance(store, stores.Hub) else None}


def test_the_hubs_token_stays_with_the_hub(server, monkeypatch, jpeg):
    pytest.importorskip("huggingface_hub")
    with Server() as cdn:
        moved = reply(302, Location=cdn.url("/0.jpg", stored(jpeg())))
        image(stores.Hub(server, monkeypatch).put("0.jpg", b"", moved))
        assert [headers["Authorization"] for headers in cdn.requests["/0.jpg"]] == [None]


def test_hdfs(monkeypatch, ten_minutes, videos, images, tmp_path):
    pytest.importorskip("pyarrow")
    stores.hdfs_on_local_files(monkeypatch)
    cap = {"max_download_bytes": ten_minutes.stat().st_size // 10}
    assert not video(f"hdfs://namenode{ten_minutes}", cap, **RANGE).repairs
    for path in (ten_minutes, videos("mpegts.ts"), videos("frames_2.mp4")):
        assert_loads(f"hdfs://namenode{path}", path, nframes=2)
    assert image(f"hdfs://namenode{images('plain.png')}") == image(images("plain.png"))
    with pytest.raises(safe.MediaNotFoundError):
        video(f"hdfs://namenode{tmp_path}/absent.mp4")


class Driver(fsspec.AbstractFileSystem):
    """Serves local files with the quirk that a test gives it."""

    cachable = False

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": os.path.getsize(path), "mtime": 1}

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("quirky://")

    def _open(self, path, mode, block_size, autocommit, cache_options):
        with open(path, "rb") as file:
            return self.file_class(file.read())


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError("only valid on seekable files")


class InclusiveEnd(io.BytesIO):
    def read(self, count):
        return super().read(count + 1)


class ShortReads(io.BytesIO):
    def read(self, count):
        return super().read(min(count, 50_000))


@pytest.mark.parametrize("file_class", [Unseekable, InclusiveEnd, ShortReads])
def test_a_driver_with_ways_of_its_own(ten_minutes, file_class):
    quirky = type("Quirky", (Driver,), {"file_class": file_class})
    fsspec.register_implementation("quirky", quirky, clobber=True)
    assert_loads(f"quirky://{ten_minutes}", ten_minutes, **RANGE)


class Listed(fsspec.AbstractFileSystem):
    """As adlfs, it answers from a listing of the folder, and forgets only the path it is given."""

    protocol, cachable = "listed", False
    listings = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.dircache = self.listings  # fsspec may make a driver for each thread

    def ls(self, path, **_):
        if path not in self.dircache:
            self.dircache[path] = [
                {"name": each.path, "type": "file", "size": each.stat().st_size, "etag": "1"}
                for each in os.scandir(path)
            ]
        return self.dircache[path]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def _open(self, path, *_, **__):
        with open(path, "rb") as file:
            return io.BytesIO(file.read(self.size(path)))


@pytest.mark.parametrize("kind", ["video", "image"])
def test_an_object_that_was_replaced_since_its_folder_was_listed(tmp_path, videos, images, kind):
    fsspec.register_implementation("listed", Listed, clobber=True)
    whole = Path(videos("mpegts.ts") if kind == "video" else images("plain.png"))
    (path := tmp_path / whole.name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    fsspec.filesystem("listed").ls(str(tmp_path))
    shutil.copy(whole, path)
    if kind == "video":
        assert_loads(f"listed://{path}", whole)
    else:
        assert image(f"listed://{path}") == image(whole)


@pytest.mark.parametrize(("status", "temporary"), [(503, True), (400, False)])
def test_the_status_inside_a_drivers_error(server, monkeypatch, pauses, status, temporary):
    """ossfs wraps either in EIO."""
    ossfs = pytest.importorskip("ossfs")
    stores.OSS(server, monkeypatch)
    server.url("/clips/a.jpg", reply(status))

    class Subclass(ossfs.OSSFileSystem):
        def _open(self, path, **_):
            return io.BytesIO(self.cat_file(path.removeprefix("wrapped://")))

    fsspec.register_implementation("wrapped", Subclass, clobber=True)
    with pytest.raises(safe.DownloadError) as raised:
        image("wrapped://clips/a.jpg")
    assert is_temporary(raised.value) == temporary and len(pauses) == 3 * temporary


def test_nginx_and_mirrors_behind_it(ten_minutes, tmp_path):
    """Each mirror makes its ETag from the time at which the file was copied there."""
    for number in (0, 1):
        (tmp_path / str(number)).mkdir()
        os.utime(shutil.copy(ten_minutes, tmp_path / f"{number}/a.mp4"), (number + 1,) * 2)
    settings = f"""
        map $http_range $mirror {{ default 1; "~^bytes=0-" 0; }}
        server {{
            listen PORT;
            location /one/ {{ alias {tmp_path}/0/; }}
            location /rangeless/ {{ alias {tmp_path}/0/; max_ranges 0; }}
            location = /mirrors/a.mp4 {{ alias {tmp_path}/$mirror/a.mp4; }}
        }}"""
    with stores.nginx(tmp_path, settings) as address:
        cap = {"max_download_bytes": ten_minutes.stat().st_size // 10}
        assert not video(f"{address}/one/a.mp4", cap, **RANGE).repairs
        for place in ("one", "rangeless", "mirrors"):
            process_cache.clear()
            assert_loads(f"{address}/{place}/a.mp4", ten_minutes, **RANGE)

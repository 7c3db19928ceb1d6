"""Fakes of the stores on loopback, each set up for its real client library."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from tests.support.server import reply, stored

FOLDER_SIZE = 20_000
TOKEN = "hf_dummy"


def only_loopback(monkeypatch):
    """A client that falls back on its default endpoint fails before it has looked the name up."""
    look_up = socket.getaddrinfo

    def checked(host, *arguments, **keywords):
        assert host == "127.0.0.1", f"{host} is not the fake store"
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


def _query(handler, name, default=None):
    return parse_qs(urlsplit(handler.path).query).get(name, [default])[0]


class Hub:
    """One dataset with one large folder. A file redirects to a signed URL, as on the real one."""

    def __init__(self, server, monkeypatch, answer=stored):
        import fsspec
        from huggingface_hub import HfFileSystem, constants, file_download

        self.server, self._answer, self._size = server, answer, 0
        self._endpoint = endpoint = server.url("", reply(404))
        only_loopback(monkeypatch)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # before version 1, the second has a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": endpoint, "token": TOKEN})
        HfFileSystem.clear_instance_cache()
        server.url("/api/datasets/me/clips", reply(body=b'{"id": "me/clips"}'))
        server.url("/api/datasets/me/clips/tree/main/all", self._list)

    def put(self, name, data, *first_answers):
        self._size = len(data)
        target = self.server.url(f"/cdn/{name}", self._answer(data))
        redirect = reply(302, Location=f"{target}?Signature=x")
        self.server.url(f"/datasets/me/clips/resolve/main/all/{name}", *first_answers, redirect)
        return f"hf://datasets/me/clips/all/{name}"

    def api_calls(self):
        return sum(len(seen) for path, seen in self.server.requests.items() if "/api/" in path)

    def _list(self, handler):
        start, headers = int(_query(handler, "cursor", 0)), {}
        page = [
            {"type": "file", "oid": "0", "size": self._size, "path": f"all/{number}.mp4"}
            for number in range(start, start + 1000)
        ]
        if start + 1000 < FOLDER_SIZE:
            path = urlsplit(handler.path).path
            headers["Link"] = f'<{self._endpoint}{path}?cursor={start + 1000}>; rel="next"'
        reply(body=json.dumps(page).encode(), **headers)(handler)


class OSS:
    """One bucket with one large folder. It serves only what is signed with the dummy key."""

    def __init__(self, server, monkeypatch, answer=stored):
        import fsspec
        import ossfs

        self.server, self._answer, self._size = server, answer, 0
        only_loopback(monkeypatch)
        monkeypatch.setenv("OSS_ENDPOINT", server.url("", reply(404)))
        monkeypatch.setitem(fsspec.config.conf, "oss", {"key": "dummy", "secret": "dummy"})
        ossfs.OSSFileSystem.clear_instance_cache()
        server.url("/clips/", self._list)

    def put(self, name, data, *first_answers):
        def signed(handler):
            has_key = "dummy" in handler.path + handler.headers.get("Authorization", "")
            (self._answer(data) if has_key else reply(403))(handler)

        self._size = len(data)
        self.server.url("/clips/" + quote(f"all/{name}", safe=""), *first_answers, signed)
        return f"oss://clips/all/{name}"

    def api_calls(self):
        return len(self.server.requests["/clips/"])

    def _list(self, handler):
        start = int(_query(handler, "marker", 0))
        stop = start + int(_query(handler, "max-keys", 100))
        numbers = range(start, stop) if _query(handler, "prefix") == "all/" else ()
        objects = "".join(
            f"<Contents><Key>all/{number}.mp4</Key><Size>{self._size}</Size><ETag>1</ETag>"
            "<LastModified>2025-01-01T00:00:00.000Z</LastModified><Type>Normal</Type>"
            "<StorageClass>Standard</StorageClass></Contents>"
            for number in numbers
        )
        more = str(bool(numbers) and stop < FOLDER_SIZE).lower()
        page = f"<IsTruncated>{more}</IsTruncated><NextMarker>{stop}</NextMarker>{objects}"
        reply(body=f"<ListBucketResult>{page}</ListBucketResult>".encode())(handler)


def hdfs_on_local_files(monkeypatch):
    """fsspec's own driver for hdfs://, with pyarrow's local file system in place of a cluster."""
    import importlib

    from fsspec.implementations.arrow import ArrowFSWrapper, HadoopFileSystem
    from pyarrow.fs import LocalFileSystem

    class Driver(HadoopFileSystem):
        def __init__(self, **_):
            ArrowFSWrapper.__init__(self, LocalFileSystem())

    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "hdfs", Driver)


@contextmanager
def nginx(folder, http_block):
    """Yields its address. In the block of settings, PORT stands for its port."""
    if (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (settings := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors; events {{}}"
        f"http {{ access_log {folder}/access; {''.join(f'{k}_temp_path {folder};' for k in kinds)}"
        f"{http_block.replace('PORT', f'127.0.0.1:{port}')} }}"
    )
    with subprocess.Popen([program, "-p", folder, "-c", settings]) as process:
        try:
            while not (folder / "pid").exists():
                assert process.poll() is None, "nginx did not start"
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()

"""Downloads, against servers on loopback."""

import gzip
import io
import ssl
import subprocess
import sys

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._sources.names import describe
from tests.support.calls import image, video
from tests.support.server import Server, drip, reply, reset, stall


def test_video_from_a_server_without_ranges(server, videos):
    url = server.url("/a%20b.mp4", reply(body=videos.bytes("plain.mp4"), length=False)).replace(
        "%20", " "
    )
    assert torch.equal(video(url).frames, video(videos("plain.mp4")).frames)


@pytest.mark.parametrize(
    "answer",
    [
        stall,
        drip(b"HTTP/1.1 200 OK\r\nX: "),
        drip(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"),
        drip(b"HTTP/1.1 200 OK\r\n\r\n"),
    ],
    ids=["stall", "drip in the header", "drip in the body", "drip without a length"],
)
def test_one_deadline_covers_the_download(server, answer):
    with pytest.raises(safe.MediaTimeoutError, match="downloading"):
        image(server.url("/a", answer), {"timeout_s": 0.5})


@pytest.mark.parametrize(
    "fault",
    [reset, reply(500), reply(503), reply(body=b"short", length=999)],
    ids=["reset", "500", "503", "short"],
)
def test_temporary_faults_are_retried_with_back_off(server, jpeg, pauses, fault):
    assert image(server.url("/heals", fault, fault, reply(body=jpeg())))[1] == []
    assert len(pauses) == 2 and pauses[0] < pauses[1]
    with pytest.raises(safe.DownloadError, match="after 4 attempts"):
        image(server.url("/broken", fault))
    assert len(server.requests["/broken"]) == 4


def test_retry_after_is_honoured(server, jpeg, pauses):
    image(server.url("/a", reply(429, Retry_After="7"), reply(body=jpeg())))
    assert pauses == [7]
    with pytest.raises(safe.DownloadError, match="HTTP 429.*would pass timeout_s"):
        image(server.url("/b", reply(429, Retry_After="Fri, 31 Dec 2100 23:59:59 GMT")))


@pytest.mark.parametrize(
    "header",
    [
        {"Retry_After": "8"},
        {"RateLimit": '"resolvers";r=0;t=8'},
        {"RateLimit": '"day";r=900;t=5000, "burst";r=0;t=8'},
        {"RateLimit": "limit=100, remaining=0, reset=8"},
        {"RateLimit_Reset": "8"},
    ],
)
def test_a_rate_limit_is_waited_out_within_the_deadline(server, jpeg, pauses, header):
    image(server.url("/a", *[reply(429, **header)] * 6, reply(body=jpeg())))
    assert pauses == [8] * 6
    with pytest.raises(safe.DownloadError, match="would pass timeout_s"):
        image(server.url("/b", reply(429, **header)), {"timeout_s": 30})
    assert len(server.requests["/b"]) == 4


@pytest.mark.parametrize(
    ("status", "error"), [(404, safe.MediaNotFoundError), (403, safe.DownloadError)]
)
def test_lasting_faults_are_not_retried_and_show_no_secret(server, status, error):
    url = server.url("/a", reply(status)).replace("://", "://user:hunter2@") + "?token=hunter2"
    with pytest.raises(error, match=f"127.0.0.1:\\d+/a: HTTP {status}") as raised:
        video(url)
    assert "hunter2" not in str(raised.value)
    assert [headers["Authorization"] for headers in server.requests["/a"]] == [
        "Basic dXNlcjpodW50ZXIy"
    ]


def test_redirects(server, jpeg, images):
    server.url("/new", reply(body=gzip.compress(jpeg()), Content_Encoding="gzip"))
    assert image(server.url("/old", reply(302, Location="/new")))[0].size == (168, 112)
    with pytest.raises(safe.DownloadError, match="redirects"):
        image(server.url("/loop", reply(307, Location="/loop")))
    with pytest.raises(safe.DownloadError, match="file: address"):
        image(server.url("/local", reply(302, Location="file://" + images("plain.png"))))


def test_host_allow_list_holds_on_redirects(server, jpeg):
    with Server() as other:
        elsewhere = other.url("/a", reply(body=jpeg()))
        options = {"allowed_hosts": [f"127.0.0.1:{server.server_port}"]}
        for url in (elsewhere, server.url("/hop", reply(302, Location=elsewhere))):
            with pytest.raises(safe.LimitError, match="allowed_hosts"):
                image(url, options)
        assert not other.requests and server.requests
        assert image(elsewhere, {"allowed_hosts": ["127.0.0.*"]})[0].size == (168, 112)


@pytest.mark.parametrize(
    "answer",
    [
        reply(length=10**12),
        reply(body=bytes(5000), length=False),
        reply(body=gzip.compress(bytes(5000)), Content_Encoding="gzip"),
    ],
)
def test_oversize(server, answer):
    with pytest.raises(safe.LimitError, match="max_download_bytes"):
        image(server.url("/a", answer), {"max_download_bytes": 1000})


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_https_checks_the_certificate(tmp_path, jpeg, monkeypatch, variable):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url("/a", reply(body=jpeg())).replace("http", "https")
        with pytest.raises(safe.DownloadError, match="CERTIFICATE_VERIFY_FAILED"):
            image(url)
        monkeypatch.setenv(variable, str(certificate))
        assert image(url)[0].size == (168, 112)


def test_s3(s3, videos):
    s3.mkdir("clips")
    s3.pipe("clips/a.mp4", videos.bytes("plain.mp4"))
    assert torch.equal(video("s3://clips/a.mp4").frames, video(videos("plain.mp4")).frames)
    with pytest.raises(safe.MediaNotFoundError):
        video("s3://clips/b.mp4")
    for options in ({"allowed_hosts": ["other-bucket"]}, {"max_download_bytes": 100}):
        with pytest.raises(safe.LimitError):
            video("s3://clips/a.mp4", options)


def test_fsspec_schemes_obey_the_folder_allow_list(images, tmp_path):
    pytest.importorskip("fsspec")
    for url in ("local://" + images("plain.png"), "simplecache::file://" + images("plain.png")):
        with pytest.raises(safe.LimitError):
            image(url, {"allowed_folders": [tmp_path]})
    with pytest.raises(safe.InvalidElementError, match="not known"):
        image("nonsense://a/b")


def test_a_hanging_filesystem_meets_the_deadline():
    fsspec = pytest.importorskip("fsspec")
    import threading

    class Hanging(fsspec.AbstractFileSystem):
        released = threading.Event()

        def _open(self, *_, **__):
            self.released.wait(30)
            return io.BytesIO()

    fsspec.register_implementation("hanging", Hanging, clobber=True)
    with pytest.raises(safe.MediaTimeoutError):
        image("hanging://a/b", {"timeout_s": 0.3})
    Hanging.released.set()


def test_missing_fsspec_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(safe.BackendUnavailableError, match="pip install fsspec"):
        image("s3://bucket/a.jpg")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr?et@bucket/a.mp4", "s3://bucket/a.mp4"),
        ("https://host.test:8080/a@2x.jpg?signature=a b#c", "https://host.test:8080/a@2x.jpg"),
        ("https://token@host.test/a.jpg", "https://host.test/a.jpg"),
    ],
)
def test_urls_are_shown_without_secrets(url, shown):
    assert describe(url) == shown

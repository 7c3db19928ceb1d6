"""Whatever `requests.get` loads for upstream loads here. Every address is a server on loopback."""

import multiprocessing
import os
import traceback
import zlib

import pytest

import qwen_vl_safe as safe
from tests.support.calls import image
from tests.support.server import Server, drip, reply

SIZE = (168, 112)


@pytest.fixture
def proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Server() as running:
        running.address = f"http://127.0.0.1:{running.server_port}"
        yield running


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_and_the_ranges_that_bypass_it(server, proxy, jpeg, monkeypatch, variable):
    url = server.url("/a", reply(body=jpeg()))
    proxy.url(url, reply(body=jpeg(size=(56, 56))))
    monkeypatch.setenv(variable, proxy.address.replace("://", "://me:secret@"))
    assert image(url)[0].size == (56, 56) and not server.requests
    assert proxy.requests[url][0]["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    assert image(url)[0].size == SIZE and len(proxy.requests[url]) == 1


def test_limits_hold_behind_a_proxy(server, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.address)
    proxy.url(url := server.url("/a"), drip(b"HTTP/1.1 200 OK\r\nX: "))
    with pytest.raises(safe.MediaTimeoutError):
        image(url, {"timeout_s": 0.5})
    with pytest.raises(safe.LimitError):
        image(url, {"allowed_hosts": f"127.0.0.1:{proxy.server_port}"})


def test_a_host_that_is_not_ascii(proxy, jpeg, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.address)  # so that the name is never looked up
    proxy.url("http://xn--bcher-kva.test/a", reply(body=jpeg()))
    assert image("http://bücher.test/a", {"allowed_hosts": "bücher.test"})[0].size == SIZE


def test_netrc(server, jpeg, tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(netrc))
    image(server.url("/a", reply(body=jpeg())))
    assert server.requests["/a"][0]["Authorization"] == "Basic bWU6c2VjcmV0"


def test_a_login_in_the_url_outranks_netrc(server, jpeg, tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text("default login anonymous password other\n")
    monkeypatch.setenv("NETRC", str(netrc))
    server.url("/new", reply(body=jpeg()))
    image(server.url("/old", reply(302, Location="/new")).replace("//", "//me:secret@"))
    sent = {seen[0]["Authorization"] for seen in server.requests.values()}
    assert sent == {"Basic bWU6c2VjcmV0"}


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 403 \x1b[2J\x9bgone\r\n\r\n",
        b"HTTP/1.1 503 \x1b[2J\x07busy\r\n\r\n",
        b"\x1b[2J is no status line\r\n\r\n",
        b"HTTP/1.1 302 Found\r\nLocation: \x1b[2Jftp://127.0.0.1/\r\n\r\n",
    ],
)
def test_a_servers_escapes_reach_no_traceback(server, pauses, answer):
    with pytest.raises(safe.MediaError) as raised:
        image(server.url("/a", lambda handler: handler.wfile.write(answer)))
    assert "".join(traceback.format_exception(raised.value)).replace("\n", "").isprintable()


def test_a_cookie_follows_its_redirect_and_nothing_else(server, jpeg):
    target = server.url("/new", reply(body=jpeg()))
    image(server.url("/old", reply(302, Location="/new", Set_Cookie="pass=1")))
    image(target)
    assert [headers["Cookie"] for headers in server.requests["/new"]] == ["pass=1", None]


def test_deflate_and_a_bare_percent_sign(server, jpeg):
    url = server.url("/100%25zz", reply(body=zlib.compress(jpeg()), Content_Encoding="deflate"))
    assert image(url.replace("%25", "%"))[0].size == SIZE


def test_the_body_of_a_redirect_is_not_waited_for(server, jpeg):
    server.url("/new", reply(body=jpeg()))
    endless = drip(b"HTTP/1.1 302 Found\r\nLocation: /new\r\nContent-Length: 99999999\r\n\r\n")
    assert image(server.url("/old", endless), {"timeout_s": 20})[0].size == SIZE


def test_connections_are_reused_but_never_across_a_fork(server, jpeg):
    url = server.url("/a", reply(body=jpeg()))
    for _ in range(3):
        image(url)
    assert len(server.clients) == 1
    (child := multiprocessing.get_context("fork").Process(target=image, args=(url,))).start()
    child.join(120)
    image(url)
    assert child.exitcode == 0 and len(server.clients) == 2


def test_the_deadline_holds_on_a_reused_connection(server, jpeg):
    url = server.url("/a", reply(body=jpeg()), drip(b"HTTP/1.1 200 OK\r\nX: "))
    image(url)
    with pytest.raises(safe.MediaTimeoutError):
        image(url, {"timeout_s": 0.5})
    assert len(server.clients) == 1

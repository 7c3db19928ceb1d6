"""A large video is fetched only as far as it is read."""

import av
import pytest
import torch

import qwen_vl_safe as safe
from tests.support.barcode import codes_of
from tests.support.calls import video
from tests.support.encoding import FPS, N, encode, remux
from tests.support.server import reply, reset, stall, stored

RANGE = {"video_start": 300, "video_end": 305, "nframes": 4}


@pytest.fixture(scope="module", params=[{}, {"movflags": "faststart"}], ids=["plain", "faststart"])
def ten_minutes(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("long")
    encode(short := folder / "short.mp4", size=(320, 240))
    with av.open(str(path := folder / "long.mp4"), "w", container_options=request.param) as out:
        for number in range(600 * FPS // N):
            with av.open(str(short)) as clip:
                source = clip.streams.video[0]
                stream = out.streams[0] if number else out.add_stream_from_template(source)
                for packet in filter(lambda each: each.size, clip.demux(source)):
                    packet.pts += number * source.duration
                    packet.dts += number * source.duration
                    packet.stream = stream
                    out.mux(packet)
    return path


@pytest.mark.parametrize("etag", ['"1"', None])
def test_a_short_range_takes_a_small_share(server, ten_minutes, etag):
    data = ten_minutes.read_bytes()
    loaded = video(server.url("/a.mp4", stored(data, etag)), **RANGE)
    assert torch.equal(loaded.frames, video(ten_minutes, **RANGE).frames) and not loaded.repairs
    assert server.bytes_sent < len(data) / 20 and len(server.clients) == 1


def test_the_same_from_s3(s3, ten_minutes, monkeypatch):
    s3.makedirs("long", exist_ok=True)
    s3.pipe("long/a.mp4", data := ten_minutes.read_bytes())
    fetched, call = [], type(s3)._call_s3

    async def counting(self, method, *args, **kwargs):
        answer = await call(self, method, *args, **kwargs)
        if method == "get_object":
            fetched.append(answer["ContentLength"])
        return answer

    # On the class, since an older fsspec makes an instance for each thread.
    monkeypatch.setattr(type(s3), "_call_s3", counting)
    assert torch.equal(video("s3://long/a.mp4", **RANGE).frames, video(ten_minutes, **RANGE).frames)
    assert 0 < sum(fetched) < len(data) / 20
    with safe.open_video("s3://long/a.mp4") as opened:
        s3.pipe("long/a.mp4", data[:-1] + b"x")
        with pytest.raises(safe.DownloadError, match="changed"):
            opened.read([2000])


def test_other_formats_and_backends_get_it_whole_and_once(server, ten_minutes, tmp_path):
    remux(ten_minutes, matroska := tmp_path / "long.mkv")
    loaded = video(server.url("/a.mkv", stored(data := matroska.read_bytes())), **RANGE)
    assert codes_of(loaded.frames) == [index % N for index in loaded.indices]
    assert (server.bytes_sent, len(server.requests["/a.mkv"])) == (len(data), 2)
    url = server.url("/a.mp4", stored(ten_minutes.read_bytes()))
    assert torch.equal(video(url, {"isolate": True}, **RANGE).frames, loaded.frames)


@pytest.mark.parametrize("change", ["etag", "size", "whole"])
def test_an_object_that_changes_meanwhile(server, ten_minutes, change):
    data = ten_minutes.read_bytes()
    later = {
        "etag": stored(data, '"2"'),
        "size": stored(data + b"x"),
        "whole": reply(body=data, ETag='"2"'),
    }[change]
    with pytest.raises(safe.DownloadError, match="a.mp4: the object changed"):
        video(server.url("/a.mp4", stored(data), stored(data), later), **RANGE)


def test_retries_the_deadline_and_the_cap_hold_part_way(server, ten_minutes, pauses):
    good = stored(data := ten_minutes.read_bytes())
    url = server.url("/heals", good, reply(503), good, reply(body=data, ETag='"1"'), good)
    loaded = video(url, **RANGE)
    assert codes_of(loaded.frames) == [index % N for index in loaded.indices] and len(pauses) == 1
    with pytest.raises(safe.DownloadError, match="HTTP 503.*after 4 attempts"):
        video(server.url("/broken", good, good, reply(503)), **RANGE)
    with pytest.raises(safe.MediaTimeoutError):
        video(server.url("/stalls", good, good, stall), {"timeout_s": 1}, **RANGE)
    url, cap = server.url("/good", good), {"max_download_bytes": len(data) // 10}
    assert not video(url, cap, **RANGE).repairs
    with pytest.raises(safe.LimitError, match="max_download_bytes"):
        video(url, cap, nframes=400)


def test_a_server_that_shortens_ranges(server, videos, pauses):
    url = server.url("/a.ts", stored(videos.bytes("mpegts.ts"), longest_range=5000))
    assert torch.equal(video(url).frames, video(videos("mpegts.ts")).frames) and not pauses


def test_small_and_empty_files(server, videos):
    assert not video(server.url("/a", stored(videos.bytes("frames_2.mp4")))).repairs
    assert len(server.requests["/a"]) == 1
    with pytest.raises(safe.DecodeError, match="empty"):
        video(server.url("/b", stored(b""), reply()))


def test_limits_behind_simplecache(server, videos, tmp_path, monkeypatch, pauses):
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path)})
    data = videos.bytes("plain.mp4")
    for name, answer in (
        ("/sized", reply(body=data)),
        ("/unsized", reply(body=data, length=False)),
    ):
        with pytest.raises(safe.LimitError, match="max_download_bytes"):
            video("simplecache::" + server.url(name, answer), {"max_download_bytes": 1000})
    assert not any(each.stat().st_size > 1000 for each in tmp_path.iterdir())
    with pytest.raises(safe.MediaTimeoutError):
        video("simplecache::" + server.url("/stalls", stall), {"timeout_s": 0.5})
    url = "simplecache::" + server.url("/heals", reply(body=data), reset, reply(body=data))
    assert not video(url).repairs
    server.url("/heals", reply(404))
    assert not video(url).repairs  # from its copy

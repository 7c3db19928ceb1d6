"""A large video is fetched only as far as it is read."""

import itertools
import threading

import av
import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._formats import mp4
from qwen_vl_safe._sources.blob import MemoryBlob
from tests.support.barcode import codes_of
from tests.support.calls import image, video
from tests.support.encoding import N, remux
from tests.support.server import Server, reply, reset, stall, stored

RANGE = {"video_start": 300, "video_end": 305, "nframes": 4}


@pytest.mark.parametrize("etag", ['"1"', None])
def test_a_short_range_takes_a_small_share(server, ten_minutes, etag):
    data = ten_minutes.read_bytes()
    loaded = video(server.url("/a.mp4", stored(data, etag)), **RANGE)
    assert torch.equal(loaded.frames, video(ten_minutes, **RANGE).frames) and not loaded.repairs
    assert server.bytes_sent < len(data) / 20 and len(server.requests["/a.mp4"]) <= 5


def test_sample_positions_are_the_demuxers(ten_minutes):
    blob = MemoryBlob(ten_minutes.read_bytes())
    with av.open(str(ten_minutes)) as file:
        packets = [(p.stream.index, p.pos, p.size) for p in file.demux() if p.size]
    for track in (0, 1):
        samples = mp4.samples_of(blob, mp4.track_at(blob, track))
        listed = list(zip(samples.position.tolist(), samples.size.tolist(), strict=True))
        assert listed == [packet[1:] for packet in packets if packet[0] == track]
        assert 599 < samples.seconds[-1] < 600


def test_a_sample_of_a_small_file_takes_one_request(server, six_seconds):
    loaded = video(server.url("/a.mp4", stored(six_seconds.read_bytes())), nframes=4)
    assert codes_of(loaded.frames) == [index % N for index in loaded.indices]
    assert len(server.requests["/a.mp4"]) == 1


def test_ranges_are_merged_and_fetched_side_by_side(server, ten_minutes):
    good, barrier = stored(data := ten_minutes.read_bytes()), threading.Barrier(3)
    with safe.open_video(server.url("/a.mp4", good)) as opened:
        before = len(server.requests["/a.mp4"])
        server.url("/a.mp4", lambda handler: (barrier.wait(60), good(handler)))
        indices = [3000, 3100, 3200, 7000, 7149, 11_000]
        assert codes_of(opened.read(indices).data) == [index % N for index in indices]
    assert len(server.requests["/a.mp4"]) - before == 3 and server.bytes_sent < len(data) / 5


def test_a_redirect_is_followed_again_only_once_its_target_expires(server, ten_minutes):
    good = stored(ten_minutes.read_bytes())
    with Server() as other:
        first, second = (reply(302, Location=other.url(f"/{n}", good)) for n in (1, 2))
        url = server.url("/a.mp4", first, second).replace("://", "://me:secret@")
        with safe.open_video(url) as opened:
            opened.read([3000, 9000])
            assert len(server.requests["/a.mp4"]) == 1
            other.url("/1", reply(403))
            assert codes_of(opened.read([6001]).data) == [1]
            opened.read([12_000])
        assert len(server.requests["/a.mp4"]) == 2
        assert not any(h["Authorization"] for seen in other.requests.values() for h in seen)


def varying(header, values):
    def send(status, body, **headers):
        headers.pop("ETag")
        return reply(status, body, **headers, **{header: next(values)})

    return send


def if_ranged(answer):
    return lambda status, *rest, **headers: (answer if status == 206 else reply)(
        status, *rest, **headers
    )


ODD_SERVERS = {
    "mirrors": varying("ETag", (f'"{number}"' for number in itertools.count())),
    "weak at times": varying("ETag", itertools.cycle(['"1"', 'W/"1"'])),
    "modified now": varying("Last_Modified", map(str, itertools.count())),
    **{
        str(code): if_ranged(lambda *_, code=code, **__: reply(code))
        for code in (400, 416, 500, 501)
    },
    "200 with Content-Range": lambda _, body, **headers: reply(200, body, **headers),
    "200 with only the slice": lambda _, body, **__: reply(200, body),
    "206 without Content-Range": lambda status, body, **_: reply(status, body),
    "a byte too many": if_ranged(lambda _, body, **headers: reply(206, body + b"x", **headers)),
}


@pytest.mark.parametrize("name", ODD_SERVERS)
def test_a_server_on_which_only_a_plain_get_works(server, videos, pauses, name):
    url = server.url("/a.ts", stored(videos.bytes("mpegts.ts"), send=ODD_SERVERS[name]))
    loaded, expected = video(url, video_start=0), video(videos("mpegts.ts"), video_start=0)
    assert torch.equal(loaded.frames, expected.frames) and loaded[1:] == expected[1:]
    assert "Range" not in server.requests["/a.ts"][-1]


def test_attempts_that_make_progress_are_not_counted(server, six_seconds, jpeg, pauses):
    def breaking(status, body, **headers):
        return reply(status, body[:300_000], len(body), **headers)

    padded = six_seconds.read_bytes() + (2_000_008).to_bytes(4, "big") + b"free" + b"x" * 2_000_000
    url = server.url("/a.mp4", stored(padded, send=breaking))
    assert not video(url, nframes=4).repairs and len(server.requests["/a.mp4"]) > 4
    assert image(server.url("/a.jpg", stored(jpeg() + bytes(2_000_000), send=breaking)))
    assert not pauses


@pytest.mark.slow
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


@pytest.mark.parametrize("change", ["bytes", "size", "whole"])
def test_an_object_that_changes_meanwhile(server, ten_minutes, change):
    data = ten_minutes.read_bytes()
    altered = data[:20] + b"x" + data[21:]
    later = {
        "bytes": stored(altered, '"2"'),
        "size": stored(data + b"x"),
        "whole": reply(body=altered, ETag='"2"'),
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


def test_a_short_body_is_tried_again_under_a_driver(server, videos, tmp_path, monkeypatch, pauses):
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path)})
    data = videos.bytes("plain.mp4")
    whole, short = reply(body=data), reply(body=data[:999], length=len(data))
    assert not video("simplecache::" + server.url("/a", whole, short, whole)).repairs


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

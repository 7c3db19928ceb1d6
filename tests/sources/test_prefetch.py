"""Downloads overlap, even where decoding has one thread."""

import threading

import pytest
import torch

import qwen_vl_safe as safe
from tests.support.calls import chat, video
from tests.support.server import reply, stored

ONE_THREAD = safe.Options(threads=1)


def together(count, answer):
    """Answers only once so many requests are waiting."""
    barrier = threading.Barrier(count)
    return lambda body: lambda handler: (barrier.wait(20), answer(body)(handler))


@pytest.mark.parametrize("width", [3, 8])
def test_a_lists_frames(server, jpeg, monkeypatch, width):
    monkeypatch.setattr(safe.vision_process, "MAX_NUM_WORKERS_FETCH_VIDEO", width)
    frames, answer = [jpeg(code) for code in range(2 * width)], together(width, stored)
    urls = [server.url(f"/{code}", answer(frame)) for code, frame in enumerate(frames)]
    assert torch.equal(video(urls, {"threads": 1}).frames, video(frames).frames)
    assert len(server.clients) == width and all(len(r) == 1 for r in server.requests.values())


def test_a_conversations_items(server, jpeg, videos):
    answer = together(3, stored)
    parts = [
        {"video": server.url("/clip", answer(videos.bytes("frames_2.mp4")))},
        *({"image": server.url(f"/{n}", answer(jpeg(size=(56 * n, 56))))} for n in (1, 2)),
    ]
    images, clips = safe.process_vision_info(chat(*parts), options=ONE_THREAD)
    assert [image.width for image in images] == [56, 112] and len(clips) == 1


def test_a_failed_download_stays_with_its_own_frame_or_item(server, jpeg):
    good, gone = server.url("/good", stored(jpeg())), server.url("/gone", reply(404))
    loaded = video([good, gone, good, good], {"threads": 1})
    assert loaded.kinds == ["frames_replaced"] and "frame 1" in loaded.repairs[0].detail
    with pytest.raises(safe.MediaNotFoundError, match="gone .*part 1"):
        safe.process_vision_info(chat(*({"image": url} for url in (good, gone, good))))
    with pytest.raises(safe.LimitError, match="allowed_hosts"):
        video([good, good], {"allowed_hosts": []})

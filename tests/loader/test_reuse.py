"""What a process gives again from memory, and what it must not."""

import io
import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process
from qwen_vl_safe._loader import handlers
from qwen_vl_safe._loader.cache import memory
from qwen_vl_safe._sources import blob
from qwen_vl_safe._video import files, frame_list
from qwen_vl_safe.errors import mark_temporary
from tests.support.calls import chat, count_calls, image, video
from tests.support.encoding import encode
from tests.support.server import stored

OFF = {"reuse_bytes": 0}
_DECODERS = (
    (handlers, "load_image"),
    (files.VideoFile, "load"),
    (frame_list, "load_frame_list"),
)


@pytest.fixture
def decodes(monkeypatch):
    """A list that grows by one for each image or video that is decoded."""
    return count_calls(monkeypatch, *_DECODERS)


@pytest.fixture
def photo(tmp_path, jpeg):
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    return str(tmp_path / "photo.jpg")


@pytest.fixture
def coarse_clock(monkeypatch):
    """Each file keeps its first times, as when all the writes fall within one tick."""
    first, start = {}, blob.FileBlob.__init__

    def opened(self, file, path=None):
        start(self, file, path)
        if path is not None:
            self._status = first.setdefault((path, self.size), self._status)

    monkeypatch.setattr(blob.FileBlob, "__init__", opened)


def bitmap(path, shade):
    """Its size and both its ends are the same for every shade."""
    picture = Image.new("RGB", (112, 112))
    picture.paste((shade,) * 3, (0, 50, 112, 60))
    picture.save(path, "BMP")


def held_bytes():
    return sum(slot.size_bytes for slot in memory._recent.slots.values() if slot.entry)


def test_each_kind_is_decoded_once(decodes, photo, short_clips, jpeg, server):
    data = jpeg(3)
    url = server.url("/a.jpg", stored(data))
    for _ in range(3):
        for source in (photo, data, io.BytesIO(jpeg(4)), url):
            image(source)
        video(short_clips[0])
        video([photo, data])
        vision_process._read_video_decord({"video": short_clips[1]})
        with safe.open_video(short_clips[2]) as opened:
            opened.read([3, 1])
    assert len(decodes) == 8


def test_a_sound_is_decoded_once(sounds, monkeypatch):
    from qwen_vl_safe._audio import sound

    part = {"audio": sounds(next(name for name in sounds.truth if name.endswith(".wav")))}
    expected = safe.fetch_audio(part, options=safe.Options(**OFF))
    safe.fetch_audio(part).fill(0)
    monkeypatch.delattr(sound, "load_sound")
    assert np.array_equal(safe.fetch_audio(part), expected)


def test_zero_keeps_none(decodes, photo):
    parts = [{"image": photo}] * 2
    for _ in range(2):
        safe.process_vision_info(chat(*parts), options=safe.Options(**OFF))
    assert len(decodes) == 4 and not memory._recent.slots


@pytest.mark.parametrize("value", [-1, None, "much", True])
def test_a_wrong_budget_is_refused(value):
    with pytest.raises(safe.RequestError, match="reuse_bytes"):
        safe.Options(reuse_bytes=value)


def test_equal_parts_of_a_call_are_loaded_once_even_if_too_large_to_hold(
    decodes, short_clips, jpeg, server
):
    url, own = server.url("/a.jpg", stored(jpeg())), Image.open(io.BytesIO(jpeg(1)))
    parts = [{"image": url}, {"image": own}, {"video": short_clips[0]}]
    prompts = [chat(*map(dict, parts)) for _ in range(4)]
    images, videos = safe.process_vision_info(prompts, options=safe.Options(reuse_bytes=1))
    assert len(decodes) == 3 and len(server.requests["/a.jpg"]) == 1
    expected = safe.process_vision_info(prompts, options=safe.Options(**OFF))
    images[0].paste(0, (0, 0, 9, 9))
    videos[0].zero_()
    assert images[1:] == expected[0][1:] and all(map(torch.equal, videos[1:], expected[1][1:]))


@pytest.mark.parametrize("reuse_bytes", [1, 1 << 28])
def test_threads_share_a_load(monkeypatch, short_clips, reuse_bytes):
    load, wait, calls = files.load_file, memory._wait_for, []
    everyone = threading.Barrier(4)
    monkeypatch.setattr(files, "load_file", lambda *given: calls.append(1) or load(*given))
    monkeypatch.setattr(memory, "_wait_for", lambda *given: (everyone.wait(60), wait(*given))[1])
    with ThreadPoolExecutor(4) as pool:
        clips = list(pool.map(video, [short_clips[0]] * 4, [{"reuse_bytes": reuse_bytes}] * 4))
    assert len(calls) == 1 and len({clip.frames.data_ptr() for clip in clips}) == 4
    assert all(torch.equal(clip.frames, clips[0].frames) for clip in clips)


def test_a_fork_does_not_wait_for_its_parents_load(monkeypatch, photo):
    load, parent = handlers.load_image, os.getpid()
    has_begun, may_end = threading.Event(), threading.Event()

    def slowly(*given):
        if os.getpid() == parent:
            has_begun.set()
            may_end.wait(60)
        return load(*given)

    monkeypatch.setattr(handlers, "load_image", slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(image, photo)
        has_begun.wait(60)
        (child := multiprocessing.get_context("fork").Process(target=image, args=[photo])).start()
        child.join(30)
        may_end.set()
    child.kill()
    assert child.exitcode == 0


def test_a_file_rewritten_within_a_tick_is_read_again(tmp_path, coarse_clock, monkeypatch):
    path = str(tmp_path / "a.bmp")
    for shade in (10, 20, 30):
        bitmap(path, shade)
        if shade == 30:  # the next load comes long after that write
            monkeypatch.setattr(blob, "_LONGEST_TICK_S", 0)
        assert image(path)[0].getpixel((50, 55)) == (shade,) * 3
        assert video([path] * 2).frames.max() == video([path] * 2, OFF).frames.max()


def test_a_link_that_is_moved_to_a_like_file_is_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(blob, "_LONGEST_TICK_S", 0)
    monkeypatch.setattr(blob.FileBlob, "identity", lambda self: "the same times and ends")
    for shade in (10, 20):
        bitmap(tmp_path / f"{shade}.bmp", shade)
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(f"{shade}.bmp")
        assert image(tmp_path / "link")[0].getpixel((50, 55)) == (shade,) * 3


def test_a_callers_own_object_may_change(tmp_path):
    data, own = bytearray(), Image.new("RGB", (112, 112))
    for shade in (10, 20):
        bitmap(tmp_path / "a.bmp", shade)
        data[:] = (tmp_path / "a.bmp").read_bytes()
        data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)  # so that the hint stays
        own.paste((shade,) * 3, (0, 50, 112, 60))
        for source in (data, io.BytesIO(data), own):
            assert image(source)[0].getpixel((50, 51)) == (shade,) * 3


def test_constants_and_replaced_functions_take_effect(monkeypatch, photo, short_clips):
    assert image(photo)[0].size == (168, 112) and len(video(short_clips[2]).frames) == 6
    monkeypatch.setattr(vision_process, "FPS_MAX_FRAMES", 4)
    assert len(video(short_clips[2]).frames) == 4
    sides = iter([28, 56, 84])
    monkeypatch.setattr(vision_process, "smart_resize", lambda *_, **__: (next(sides),) * 2)
    assert image(photo)[0].size == (28, 28)
    images, _ = safe.process_vision_info(chat({"image": photo}, {"image": photo}))
    assert sorted(each.width for each in images) == [56, 84]


def test_limits_hold(monkeypatch, tmp_path, photo):
    (allowed := tmp_path / "allowed").mkdir()
    image(photo)
    for limit in ({"allowed_folders": [allowed]}, {"max_source_pixels": 100}):
        with pytest.raises(safe.LimitError):
            image(photo, limit)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(safe.LimitError):
        image(photo)


def test_repairs_and_warnings_come_again(decodes, jpeg, short_clips, caplog):
    cut = jpeg()[:-900]
    first, second = image(cut)[1], image(cut)[1]
    assert first == second and [repair.kind for repair in first] == ["truncated"]
    for _ in range(2):
        video(short_clips[0], total_pixels=10)
    assert caplog.text.count("repaired") == caplog.text.count("exceed total_pixels") == 2
    assert len(decodes) == 2


def test_what_a_temporary_fault_has_spoilt_is_not_kept(monkeypatch, photo, jpeg):
    decode, frames = frame_list.decode_image, [photo, jpeg(1), jpeg(2), jpeg(3)]

    def failing(source, *given, **named):
        if source is frames[2]:
            raise mark_temporary(safe.DecodeError("reading it failed"))
        return decode(source, *given, **named)

    with monkeypatch.context() as patch:
        patch.setattr(frame_list, "decode_image", failing)
        assert video(frames).kinds == ["frames_replaced"]
    assert video(frames).kinds == []


def test_a_pass_without_repeats_soon_holds_nothing_and_wakes_at_the_first(decodes, jpeg):
    small = {"reuse_bytes": 12 * 168 * 112 * 4}
    for code in range(30):
        image(jpeg(code), small)
        assert held_bytes() <= 8 * 168 * 112 * 4
    assert held_bytes() == 0
    decodes.clear()
    for code in range(40, 60):
        for _ in range(4):
            image(jpeg(code), small)
        assert 0 < held_bytes() <= small["reuse_bytes"]
    assert len(decodes) == 20 + 1


def test_a_worker_holds_little_until_it_meets_a_repeat(monkeypatch, decodes, short_clips):
    monkeypatch.setattr(memory, "_TRIAL_BYTES", 1000)
    for clip in short_clips[:2]:
        latest = video(clip).frames
    assert held_bytes() == latest.numel()
    monkeypatch.setattr(memory, "is_loader_worker", lambda: True)
    video(short_clips[2])
    assert held_bytes() == latest.numel()
    for _ in range(3):
        video(short_clips[2])
    assert len(decodes) == 4


class World:
    """Files that are edited at random, and loads of them whose results are then spoilt."""

    def __init__(self, folder, jpeg, seed):
        self.chance, self.folder, self.jpeg = random.Random(seed), folder, jpeg
        self.clips = []
        for number in range(3):
            encode(folder / "made.mp4", range(number, 12 + number), size=(96, 64))
            self.clips.append((folder / "made.mp4").read_bytes())
        self.names = [f"{n}.{suffix}" for suffix in ("bmp", "jpg", "mp4") for n in range(2)]
        for name in self.names:
            self.edit(name)

    def edit(self, name):
        path, chance = self.folder / name, self.chance
        if name.endswith("bmp"):
            bitmap(path, chance.randrange(256))
        elif chance.random() < 0.1:
            path.unlink(missing_ok=True)
        else:
            data = chance.choice(self.clips) if "mp4" in name else self.jpeg(chance.randrange(9))
            path.write_bytes(data[: int(len(data) * chance.choice([1, 1, 0.8]))])

    def part(self):
        paths = [str(self.folder / name) for name in self.names]
        kind, source = self.chance.choice(
            [("image", each) for each in paths[:4]]
            + [("video", each) for each in (*paths[4:], paths[:2], paths[2:4])]
        )
        return {kind: source, "min_pixels": 3136, "max_pixels": self.chance.choice([3136, 9000])}

    @staticmethod
    def outcome(parts, options):
        repairs = []
        try:
            images, videos, _ = safe.process_vision_info(
                chat(*parts), True, True, options=options, on_repair=repairs.append
            )
        except safe.MediaError as error:
            return type(error), str(error)
        seen = [repairs]
        for picture in images or ():
            seen += [type(picture), picture.size, picture.tobytes(), dict(picture.info)]
            picture.paste(0, (0, 0, 20, 20))
            picture.info["spoilt"] = True
        for frames, metadata in videos or ():
            seen += [frames.dtype, frames.stride(), frames.numpy().tobytes(), repr(metadata)]
            frames.numpy().fill(1)
            metadata["frames_indices"].clear()
        return seen

    def agrees(self, calls, options):
        return all(
            self.outcome(parts, options) == self.outcome(parts, replace(options, **OFF))
            for parts in calls
        )


@pytest.mark.parametrize("seed", range(3))
def test_no_difference_between_reuse_and_none(tmp_path, jpeg, seed, decodes, monkeypatch):
    world = World(tmp_path, jpeg, seed)
    chance, forking = world.chance, multiprocessing.get_context("fork")
    choices = [
        safe.Options(threads=1),
        safe.Options(threads=2, dtype="uint8", on_unreadable="placeholder"),
        safe.Options(threads=1, reuse_bytes=60_000),
    ]
    with_reuse = without = 0
    for step in range(25):
        world.edit(chance.choice(world.names))
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", step % 7 == 6)
        options, parts = chance.choice(choices), [world.part() for _ in range(3)]
        calls = [chance.choices(parts, k=chance.randint(1, 3)) for _ in range(4)]
        decodes.clear()
        expected = [world.outcome(call, replace(options, **OFF)) for call in calls]
        without += len(decodes)
        decodes.clear()
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(world.outcome, calls, [options] * 4)) == expected
        with_reuse += len(decodes)
        if step % 8 == 0:
            child = forking.Process(target=lambda: os._exit(not world.agrees(calls, options)))  # noqa: B023
            child.start()
            child.join()
            assert child.exitcode == 0
    assert with_reuse < 0.7 * without

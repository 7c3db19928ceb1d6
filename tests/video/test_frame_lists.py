import base64
import io
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process
from qwen_vl_safe._frameworks.frame_lists import load_frames
from qwen_vl_safe._frameworks.media import WholeImage, load_image
from tests.support.barcode import codes_of, draw
from tests.support.calls import chat, video


@pytest.mark.parametrize("empty", [[], (), np.array([], object), torch.zeros(0, 3, 8, 8)])
def test_empty_list(empty):
    conversation = [
        {"role": "system", "content": "hi"},
        *chat({"type": "text", "text": "a"}, {"video": empty}),
    ]
    with pytest.raises(safe.EmptyVideoError, match="message 1, part 1.*empty"):
        safe.process_vision_info(conversation)


def test_placeholder_for_an_empty_list():
    loaded = video([], {"on_unreadable": "placeholder"})
    assert loaded.frames.shape == (2, 3, 224, 224) and (loaded.frames == 128).all()
    assert loaded.metadata == {"fps": 2.0, "frames_indices": [0, 1], "total_num_frames": 2.0}
    assert [(repair.kind, repair.lost) for repair in loaded.repairs] == [("placeholder", 1.0)]


@pytest.mark.parametrize(("threads", "most"), [(0, 8), (-3, 8), (4, 0), (None, -1), (4, 8)])
def test_the_pool_never_has_no_threads(monkeypatch, jpeg, threads, most):
    monkeypatch.setattr(vision_process, "MAX_NUM_WORKERS_FETCH_VIDEO", most)
    assert codes_of(video([jpeg(n) for n in range(5)], {"threads": threads}).frames) == [
        0,
        1,
        2,
        3,
        4,
        4,
    ]


def test_bad_frames_give_way_to_their_nearest_good_one(jpeg, caplog):
    frames = ["absent.jpg", jpeg(1), jpeg(2), b"junk", None, jpeg(5)]
    with caplog.at_level(logging.WARNING, "qwen_vl_safe"):
        loaded = video(frames)
    assert codes_of(loaded.frames) == [1, 1, 2, 2, 5, 5] and loaded.indices == list(range(6))
    assert [(repair.kind, repair.lost) for repair in loaded.repairs] == [("frames_replaced", 0.5)]
    assert (
        len(caplog.records) == 1
        and "\n" not in caplog.messages[0]
        and not caplog.records[0].exc_info
    )
    with pytest.raises(safe.DecodeError, match="3 of 6 frames.*absent.jpg"):
        video(frames, {"max_damage": 0.4})
    with pytest.raises(safe.DecodeError, match="2 of 2 frames"):
        video([b"a", b"b"], {"max_damage": 1})


@pytest.mark.parametrize("orientation", range(1, 9))
def test_lost_rows_come_from_the_nearest_intact_frame(orientation):
    def solid(colour):
        (exif := Image.Exif())[0x0112] = orientation
        noise = np.random.default_rng(0).integers(0, 20, (224, 224, 3))
        Image.fromarray((noise + colour).astype(np.uint8)).save(
            buffer := io.BytesIO(), "JPEG", exif=exif
        )
        return buffer.getvalue()

    red, green, blue = map(solid, [(220, 0, 0), (0, 220, 0), (0, 0, 220)])
    loaded = video([red, green[: len(green) // 2], blue, blue])
    strongest = loaded.frames[1].argmax(0)
    assert (loaded.frames[1].max(0).values > 190).all()  # no grey is left
    assert 0.3 < (strongest == 1).float().mean() < 0.55 and (strongest != 2).all()
    assert loaded.kinds == ["truncated"] and 0.45 < loaded.repairs[0].lost < 0.7


def test_sizes_follow_the_first_frame(jpeg):
    loaded = video([jpeg(0), jpeg(1, (320, 200))])
    assert codes_of(loaded.frames) == [0, 1] and loaded.frames.shape[2:] == (112, 168)


@pytest.mark.parametrize("first", ["whole", "unreadable"])
def test_threads_change_nothing_about_which_frame_sets_the_size(jpeg, first):
    Image.new("RGB", (2100, 10)).save(file := io.BytesIO(), "JPEG")
    sliver = file.getvalue()  # it would be refused if it were the first
    frames = [jpeg(0) if first == "whole" else b"junk", jpeg(1, (320, 200)), sliver, jpeg(3)]
    one, four = (video(frames, {"threads": threads}) for threads in (1, 4))
    assert torch.equal(one.frames, four.frames) and one.repairs == four.repairs


@pytest.mark.parametrize(("sizes", "expected"), [("pypi", (384, 640)), ("github", (352, 640))])
def test_both_releases_sizes(sizes, expected):
    frames = [Image.new("RGB", (640, 360))]
    assert (
        safe.fetch_video({"video": frames}, 16, options=safe.Options(frame_list_sizes=sizes)).shape[
            2:
        ]
        == expected
    )


def test_indices_count_in_raw_frames(jpeg):
    metadata = video([jpeg()] * 4, sample_fps=1, raw_fps=30).metadata
    assert metadata == {"fps": 30, "frames_indices": [0, 30, 60, 90], "total_num_frames": 120.0}


def test_arrays_tensors_and_one_shared_file(jpeg):
    stack = np.stack([draw(0), draw(1)])
    for source in (stack, torch.from_numpy(stack).permute(0, 3, 1, 2), list(stack / 255)):
        assert codes_of(video(source).frames) == [0, 1]
    shared = [io.BytesIO(jpeg(3))] * 8 + [Image.open(io.BytesIO(jpeg(4)))] * 8
    assert codes_of(video(shared, {"threads": 4}).frames) == [3] * 8 + [4] * 8


def test_fast_mode(jpeg):
    frames = [base64.b64encode(jpeg(n, (640, 480), quality=60)).decode() for n in range(2)]
    exact, fast = (
        video(frames, {"resize": mode}, max_pixels=100_000).frames for mode in ("exact", "fast")
    )
    assert (exact - fast).abs().mean() < 0.5


def test_limit_on_length():
    with pytest.raises(safe.LimitError, match="max_list_frames"):
        video(["absent.jpg"] * 5, {"max_list_frames": 4})


@pytest.mark.parametrize("tag", [1, 6])
def test_loading_a_framework_and_a_repaired_copy_mend_alike(jpeg, tmp_path, tag):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = tag
    files = [jpeg(code, exif=exif) for code in range(4)]
    files[1] = files[1][: len(files[1]) // 2]
    frames = [str(tmp_path / f"{position}.jpg") for position in range(4)]
    for position in (0, 1, 3):
        Path(frames[position]).write_bytes(files[position])
    expected = video(frames).frames
    assert expected[2].equal(expected[3])

    (dataset := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat({"video": frames})}))
    clean = tmp_path / "clean.jsonl"
    list(safe.check_dataset(dataset, write_clean=clean, write_repaired=tmp_path / "new", workers=1))
    copies = json.loads(clean.read_text())["messages"][0]["content"][0]["video"]
    loaded = video(copies)
    assert not loaded.repairs and loaded.frames.equal(expected)

    def as_a_framework(frame):
        if isinstance(frame, str):
            frame = load_image(frame, lambda file: file.open().convert("RGB"))
        return ImageOps.exif_transpose(frame)

    assert video(load_frames(frames, as_a_framework)).frames.equal(expected)


def test_a_frameworks_grey_rows_are_not_taken_for_a_loss(jpeg):
    pixels = draw(1, 160, 120)
    pixels[:16] = 128
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    frames = [jpeg(), file.getvalue()[:-400]]

    def as_a_framework(frame):
        return load_image(frame, WholeImage.open) if isinstance(frame, bytes) else frame

    assert (np.asarray(load_frames(frames, as_a_framework)[1])[:12] == 128).all()

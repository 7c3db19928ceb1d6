"""The recipes of docs/serving.md, in vLLM's real input path."""

import base64
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import torch

import qwen_vl_safe as safe
from tests.frameworks import media
from tests.frameworks.real import looks
from tests.frameworks.real.recipes import shell
from tests.frameworks.real.serving import (
    PAGE,
    TINY,
    VARIABLES,
    example,
    levels,
    render_server,
    write_model,
    write_plain,
)
from tests.support import awkward
from tests.support.barcode import codes_of, read_code
from tests.support.encoding import encode

os.environ.update(VARIABLES, no_proxy="*")
LOADERS = {"Qwen3VL": "safe_qwen3_vl", "Qwen2_5_VL": "safe_qwen2_vl"}
GOOD = ["plain.mp4", "plain.mkv", "vp9.webm", "odd.mp4", "long.mp4"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    truth = awkward.videos(folder).write_all()
    encode(folder / "odd.mp4", range(88))  # 7 frames at 2 a second
    encode(folder / "long.mp4", [number % 1000 for number in range(3000)])
    media.plant(folder)
    return SimpleNamespace(folder=folder, truth=truth)


@pytest.fixture(scope="module", params=LOADERS)
def tiny(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("model"), request.param
    processor, patch = write_model(folder, family), TINY["PATCH_SIZES"][family]
    return SimpleNamespace(folder=folder, family=family, processor=processor, patch=patch)


@pytest.fixture(scope="module")
def as_trained(tiny, clips):
    command = example("sh")
    if tiny.family == "Qwen3VL":
        command += f" --mm-processor-kwargs '{example('json')}'"
    folders = {"QWEN_VL_SAFE_LEDGER": "ledger", "QWEN_VL_SAFE_CACHE_DIR": "cache"}
    folders = {name: tiny.folder / folder for name, folder in folders.items()}
    with render_server(command, tiny.folder, clips.folder, **folders) as url:
        yield partial(ask, url, clips.folder)


@pytest.fixture(scope="module")
def trusting(tiny, clips):
    """vLLM as it comes, but that each request may name its loader."""
    command = 'vllm serve "$MODEL" --trust-request-mm-kwargs --mm-processor-cache-gb 0'
    with render_server(command, tiny.folder, clips.folder, VLLM_MAX_IMAGE_PIXELS=2_500_000) as url:
        yield partial(ask, url, clips.folder)


def ask(url, folder, name, processing=None, kind="video", **keys):
    source = name if name.startswith("data:") else (folder / name).as_uri()
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": source}}
    body = {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}
    body |= {"media_io_kwargs": {"video": keys}} if keys else {}
    body |= {"mm_processor_kwargs": processing} if processing else {}
    return requests.post(url, json=body, timeout=300)


def rendered(answer):
    """The ids, and the model's keywords for the one item."""
    from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item

    assert answer.ok, answer.text
    ((item,),) = answer.json()["features"]["kwargs_data"].values()
    return answer.json()["token_ids"], decode_mm_kwargs_item(item).get_data()


def trained(tiny, path, kind="video", **keys):
    content = [{"type": kind, kind: str(path), **keys}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    return safe.prepare_inputs(tiny.processor, messages, add_generation_prompt=True)


def assert_as_trained(tiny, answer, expected):
    ids, item = rendered(answer)
    assert ids == expected["input_ids"][0].tolist()
    assert item["video_grid_thw"].tolist() == expected["video_grid_thw"][0].tolist()
    pixels = levels(tiny.processor.video_processor, expected["pixel_values_videos"])
    assert torch.equal(item["pixel_values_videos"], pixels)
    if "second_per_grid_ts" in expected:
        seconds = float(expected["second_per_grid_ts"][0])
        assert float(item["second_per_grid_ts"]) == pytest.approx(seconds)


def frames_in(tiny, item):
    steps, rows, columns = item["video_grid_thw"].tolist()
    shape = (steps, rows // 2, columns // 2, 2, 2, 3, 2, tiny.patch, tiny.patch)
    patches = item["pixel_values_videos"].reshape(shape).permute(0, 6, 5, 1, 3, 7, 2, 4, 8)
    return patches.reshape(2 * steps, 3, rows * tiny.patch, columns * tiny.patch)


@pytest.mark.parametrize("name", [*GOOD, "rotated.mp4", "vfr.mp4", "frames_1.mp4", "cut.mp4"])
def test_the_model_is_served_what_it_was_trained_on(tiny, clips, as_trained, name):
    assert_as_trained(tiny, as_trained(name), trained(tiny, clips.folder / name))


def as_url(frames):
    payloads = (base64.b64encode(Path(frame).read_bytes()).decode() for frame in frames)
    return f"data:video/jpeg;base64,{','.join(payloads)}"


def test_a_list_of_frames_is_served_as_trained(tiny, as_trained, tmp_path):
    """It has more frames than vLLM keeps, an odd number, and sides that patches do not fit."""
    url = as_url(media.frame_list(tmp_path, 35))
    assert_as_trained(tiny, as_trained(url), trained(tiny, url))


def test_a_client_may_time_its_list(tiny, trusting, tmp_path):
    url = as_url(media.frame_list(tmp_path, 4))
    ours = partial(trusting, url, {"videos_kwargs": {"do_resize": False}})
    ours = partial(ours, video_backend="safe_as_trained", image_patch_size=tiny.patch)
    expected = trained(tiny, url, sample_fps=0.5)
    assert_as_trained(tiny, ours(fps=0.5), expected)
    origin = {"frames_indices": [0, 60, 120, 180], "total_num_frames": 240, "duration": 8}
    assert_as_trained(tiny, ours(fps=30, do_sample_frames=False, **origin), expected)
    assert "must be 4 whole numbers" in ours(frames_indices=[0, 1]).text


def test_the_ledger_the_cache_and_doctor_work_there(tiny, as_trained):
    assert as_trained("cut50_plain.mkv").ok
    repairs = media.ledger_lines(tiny.folder / "ledger", "repair")
    assert "truncated" in [each["kind"] for each in repairs]
    assert all(each["source"].startswith("sha256:") for each in repairs)
    assert sum(file.stat().st_size for file in (tiny.folder / "cache").rglob("*")) > 1e6
    assert "the plug-in fits" in shell("qwen-vl-safe doctor", tiny.folder)


def test_images_match_too(tiny, clips, as_trained):
    media.picture(1, (150, 140)).save(small := clips.folder / "small.jpg")
    expected = trained(tiny, small, "image", min_pixels=4 * (2 * tiny.patch) ** 2)
    assert rendered(as_trained("small.jpg", kind="image"))[0] == expected["input_ids"][0].tolist()
    safe.fetch_image({"image": small}, tiny.patch).save(clips.folder / "sized.png")
    pixels = rendered(as_trained("sized.png", kind="image"))[1]["pixel_values"]
    assert torch.equal(pixels, levels(tiny.processor.image_processor, expected["pixel_values"]))


def test_a_parts_keys_apply_and_a_second_resize_is_loud(tiny, clips, trusting):
    ours = partial(trusting, video_backend="safe_as_trained", image_patch_size=tiny.patch)
    as_it_is = {"videos_kwargs": {"do_resize": False}}
    for name, keys in [
        ("plain.mp4", {"nframes": 6, "max_pixels": 131_072}),
        ("long.mp4", {"fps": 0.5, "video_start": 20, "video_end": 50.5}),
        ("vfr.mkv", {"video_start": 2, "video_end": 6}),
    ]:
        expected = trained(tiny, clips.folder / name, **keys)
        assert_as_trained(tiny, ours(name, as_it_is, **keys), expected)
    smaller = {"videos_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 65_536}}}
    answer = ours("plain.mp4", smaller)
    assert answer.status_code == 400 and "do_resize" in answer.text, answer.text


@pytest.mark.parametrize("name", GOOD)
def test_good_files_give_vllms_own_inputs(tiny, trusting, name):
    (own_ids, own), (ids, ours) = (
        rendered(trusting(name, **keys)) for keys in ({}, {"video_backend": LOADERS[tiny.family]})
    )
    assert ids == own_ids
    torch.testing.assert_close(ours, own, rtol=0, atol=0)


def test_every_awkward_file_gives_right_frames_or_its_cause(tiny, clips, trusting):
    from qwen_vl_safe._frameworks.vllm.loaders import load

    loader = LOADERS[tiny.family]
    for name, truth in clips.truth.items():
        answer = trusting(name, video_backend=loader)
        if truth["kind"] == "unreadable":
            assert answer.status_code == 400 and "Error): " in answer.text, name
            continue
        metadata = load(loader, (clips.folder / name).read_bytes(), -1, {})[1]
        indices = metadata["frames_indices"]
        if name.startswith("vfr"):  # the frames on screen at the times that the model is told
            with safe.open_video(clips.folder / name) as video:
                told = np.array(indices) / metadata["fps"] + 1e-6
                indices = np.searchsorted(video.seconds, told, "right") - 1
        codes = codes_of(frames_in(tiny, rendered(answer)[1]))
        assert codes[: len(indices)] == [truth["codes"][index] for index in indices], name


def test_hdr_alpha_and_variable_rates_are_as_a_player_shows_them(tiny, clips, as_trained):
    from qwen_vl_safe._frameworks.vllm.loaders import load

    loader = LOADERS[tiny.family]
    for path, displayed in looks.plant(clips.folder).items():
        assert np.array_equal(load(loader, Path(path).read_bytes(), -1, {})[0][0], displayed)
        assert_as_trained(tiny, as_trained(path), trained(tiny, path))
    shown_ms = [*range(0, 2000, 20), *range(2000, 10_000, 200)]
    encode(uneven := clips.folder / "uneven.mp4", range(len(shown_ms)), ms=shown_ms)
    frames, metadata = load(loader, uneven.read_bytes(), -1, {})
    real = [shown_ms[read_code(frame)[0]] / 1000 for frame in np.asarray(frames)]
    told = [index / metadata["fps"] for index in metadata["frames_indices"]]
    assert real == pytest.approx(told, abs=0.21)


def test_sixteen_requests_at_once_give_the_same(tiny, trusting):
    names = [*GOOD[:4], "rotated.mp4", "cut.mp4", "mpegts.ts", "vfr.mp4"]
    as_trained = {"video_backend": "safe_as_trained", "image_patch_size": tiny.patch}
    ways = [
        partial(trusting, video_backend=LOADERS[tiny.family]),
        partial(trusting, processing={"videos_kwargs": {"do_resize": False}}, **as_trained),
    ]
    calls = [partial(way, name) for way in ways for name in names]

    def result(call):
        body = call().json()
        return body["token_ids"], body["features"]["kwargs_data"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(result, calls)) == list(map(result, calls))


def test_vllms_limits_hold_and_a_client_reaches_only_the_keys(tiny, clips, trusting):
    write_plain(clips.folder / "large.mp4", 4, 1440, 2560)
    own_sizes = {"video_backend": LOADERS[tiny.family]}
    trained_sizes = {"video_backend": "safe_as_trained", "image_patch_size": tiny.patch}
    large_frames = {"nframes": 700, "resized_height": 1000, "resized_width": 1000}
    for name, keys, cause in [
        ("large.mp4", own_sizes, "VLLM_MAX_IMAGE_PIXELS"),
        ("large.mp4", trained_sizes, "VLLM_MAX_IMAGE_PIXELS"),
        ("long.mp4", trained_sizes | large_frames, "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES"),
        ("long.mp4", trained_sizes | {"nframes": 2000}, "768"),
        ("plain.mp4", own_sizes | {"max_source_pixels": 10**12}, "max_source_pixels"),
        ("plain.mp4", trained_sizes | {"cache_dir": str(clips.folder / "mine")}, "cache_dir"),
        ("plain.mp4", trained_sizes | {"video": str(clips.folder / "odd.mp4")}, "not 'video'"),
        ("plain.mp4", trained_sizes | {"num_frames": 32}, "not num_frames"),
        ("plain.mp4", trained_sizes | {"fps": "2"}, "must be a number"),
        ("plain.mp4", {"video_backend": "safe_as_trained"}, "image_patch_size"),
    ]:
        answer = trusting(name, **keys)
        assert answer.status_code == 400 and cause in answer.text, (keys, answer.text)
    assert trusting("plain.mp4", **own_sizes).ok and not (clips.folder / "mine").exists()


def test_the_table_of_differences(tiny, clips, trusting):
    if tiny.family != "Qwen3VL":
        pytest.skip("the table is for Qwen3-VL")
    write_plain(clips.folder / "720p.mp4", 250, 720, 1280)
    write_plain(clips.folder / "1080p.mp4", 150, 1080, 1920)
    pad, found = tiny.processor.tokenizer.convert_tokens_to_ids("<|video_pad|>"), []
    for name, keys in [("720p", {}), ("1080p", {}), ("720p", {"max_pixels": 131_072})]:
        ours = trained(tiny, clips.folder / f"{name}.mp4", **keys)["input_ids"][0].tolist()
        found.append((ours.count(pad), rendered(trusting(f"{name}.mp4", keys))[0].count(pad)))
    rows = re.findall(r"\| ([\d,]+) \| ([\d,]+) \|", PAGE)
    assert found == [tuple(json.loads(each.replace(",", "")) for each in row) for row in rows]

"""``prepare_inputs`` on records, marked turns, a budget of tokens, and augmented pixels."""

import copy
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import qwen_vl_safe as safe
from tests.inputs.real_templates import learned, shared_processor, turn

SMALL = {"min_pixels": 32 * 32, "max_pixels": 100 * 100}
ANSWER = {"role": "assistant", "content": "Yes."}


@pytest.fixture
def root(tmp_path, jpeg, short_clips):
    (tmp_path / "a.jpg").write_bytes(jpeg(1))
    (tmp_path / "b.jpg").write_bytes(jpeg(2, (90, 200)))
    shutil.copy(short_clips[1], tmp_path / "c.mp4")
    return tmp_path


def prepare(given, version="3", **keywords):
    return safe.prepare_inputs(shared_processor(version), given, labels="assistant", **keywords)


def assert_same(ours, right):
    assert ours.keys() == right.keys()
    assert [key for key in right if not torch.equal(ours[key], right[key])] == []


def test_every_layout_gives_what_its_parts_give(root, caplog):
    a, b, c = (str(root / name) for name in ("a.jpg", "b.jpg", "c.mp4"))
    parts = [{"image": a}, {"video": c}, " and ", {"image": b}]
    right = prepare([turn("system", "Be brief."), turn("user", *parts), ANSWER], **SMALL)
    text, system = "<image><video> and <image>", {"role": "system", "content": "Be brief."}
    tagged = [system, {"role": "user", "content": text}, ANSWER]
    llava = [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}]
    columns = {"images": ["a.jpg", "b.jpg"], "videos": ["c.mp4"]}
    bare = [{"type": "image", "text": None}, {"type": "video"}, " and ", {"type": "image"}]
    relative = [
        system,
        turn("user", {"image": "a.jpg"}, {"video": Path("c.mp4")}, *parts[2:]),
        ANSWER,
    ]
    stored = ({"bytes": Path(a).read_bytes(), "path": None}, Image.open(b))
    for record in (
        {"messages": tagged, **columns},
        {
            "conversations": llava,
            "system": "Be brief.",
            "image": columns["images"],
            "video": "c.mp4",
        },
        {"messages": [system, turn("user", *bare), ANSWER], **columns},
        {"prompt": tagged[:2], "completion": "Yes.", "images": stored, "videos": [c]},
        {"query": text, "response": "Yes.", "system": "Be brief.", "messages": "", **columns},
        {"messages": relative, "images": None},
        [{"messages": tagged, **columns}],
        relative,
    ):
        before = repr(record)
        assert_same(prepare(record, root=root, **SMALL), right)
        assert repr(record) == before
        counts = safe.count_vision_tokens(
            record, processor=shared_processor("3"), root=root, **SMALL
        )
        assert len(counts) == 3 and sum(counts) * 4 == sum(
            len(right[key]) for key in ("pixel_values", "pixel_values_videos")
        )
    assert "shown once" not in caplog.text


def test_a_tag_at_the_start_is_the_first_part(root):
    record = {"messages": [{"role": "user", "content": "<image>What?"}], "images": ["gone.jpg"]}
    with pytest.raises(safe.MediaNotFoundError, match="message 0, part 0"):
        safe.prepare_inputs(shared_processor("3"), record, root=root)


def test_a_query_without_its_tag_gets_it_in_front(root):
    tagged, bare = ({"query": text, "image": "a.jpg"} for text in ("<image>What?", "What?"))
    assert_same(prepare(bare, root=root), prepare(tagged, root=root))


def test_each_record_of_a_batch_has_its_own_tools_and_keys(root):
    tool = {"type": "function", "function": {"name": "zoom"}}
    plain = {"messages": [turn("user", {"type": "video", "nframes": 2}), ANSWER], "video": "c.mp4"}
    inputs = prepare([{**plain, "tools": [tool]}, plain], root=root, **SMALL)
    texts = shared_processor("3").batch_decode(inputs["input_ids"])
    assert ["zoom" in text for text in texts] == [True, False]
    assert inputs["video_grid_thw"][:, 0].tolist() == [1, 1]


def test_tags_without_media_warn_once_and_bad_records_are_refused(root, caplog):
    messages = [{"role": "user", "content": "<image>What?"}, ANSWER]
    prepare([turn("user", {"image": root / "a.jpg"}, "Is <image> a tag?"), ANSWER])
    assert "<image>" not in caplog.text
    assert "<image>What?" in shared_processor("3").decode(prepare(messages)["input_ids"][0])
    assert caplog.text.count("<image> in its text and no image") == 1
    sound = turn("user", {"type": "audio", "audio": "a.wav"})
    for cause, record in {
        "1 <image> tags for 2": {"messages": messages, "images": ["a.jpg"] * 2},
        "1 <image> tags for 0": {"messages": messages},
        "no conversation": {"image": "a.jpg"},
        "0 <audio> tags for 1": {"messages": [ANSWER], "audios": ["a.wav"]},
        "audio part": {"messages": [sound]},
    }.items():
        with pytest.raises(safe.InvalidElementError, match=cause):
            prepare(record, root=root)
    with pytest.raises(safe.RequestError, match="root"):
        prepare(messages, root=root / "absent")
    with pytest.raises(safe.RequestError, match="found the keys"):
        prepare({"text": "Hi"})


@pytest.mark.parametrize("version", ["2.5", "3", "3.5"])
@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}, {"weight": 0.0, "loss": None}])
def test_marked_turns_are_not_learned(version, mark):
    def messages(mark):
        first = [turn("user", "Colour?", **mark), turn("assistant", "Mauve.", **mark)]
        return [*first, turn("user", "Again."), turn("assistant", "Red.", loss=True, weight=1)]

    everything = prepare(messages({"loss": None}), version)
    assert "Mauve." in learned(shared_processor(version), everything)
    for form in (messages(mark), {"messages": messages(mark)}):
        inputs = prepare(form, version)
        text = learned(shared_processor(version), inputs)
        assert text.endswith("Red.<|im_end|>") and text.count("<|im_end|>") == 1
        assert torch.equal(inputs["input_ids"], everything["input_ids"])


def pads_in(inputs):
    return sum(len(inputs.get(key, ())) for key in ("pixel_values", "pixel_values_videos")) // 4


def words_of(processor, inputs):
    return processor.decode(inputs["input_ids"][0], skip_special_tokens=True)


SIDES = st.integers(30, 400)


@settings(max_examples=15)
@given(
    version=st.sampled_from(["2.5", "3"]),
    sizing=st.sampled_from(["upstream", "processor"]),
    sizes=st.lists(st.tuples(SIDES, SIDES, st.sampled_from([0, 0, 3, 4])), min_size=1, max_size=3),
    share=st.floats(0, 1.1),
)
def test_max_tokens_shrinks_media_and_cuts_no_text(version, sizing, sizes, share):
    processor = shared_processor(version)
    parts = [
        {"video": [Image.new("RGB", size)] * frames, "sample_fps": 0.1}
        if frames
        else {"image": Image.new("RGB", size)}
        for *size, frames in sizes
    ]
    messages = [turn("user", *parts, "What?"), ANSWER]
    whole = prepare(messages, version, sizing=sizing)
    length, text = whole["input_ids"].numel(), whole["input_ids"].numel() - pads_in(whole)
    least = text + sum(8 if frames else 4 for *_, frames in sizes)
    limit = least + round(share * max(0, length - least))
    try:
        inputs = prepare(messages, version, sizing=sizing, max_tokens=limit)
    except safe.LimitError:  # a thin picture keeps its short side, and so takes more than 4 tokens
        assert any(max(size) > 4 * min(size) for *size, _ in sizes)
        return
    assert inputs["input_ids"].numel() <= limit
    assert words_of(processor, inputs) == words_of(processor, whole)
    counts = safe.count_vision_tokens(
        messages, processor=processor, sizing=sizing, max_tokens=limit
    )
    assert sum(counts) == pads_in(inputs)
    if limit >= length:
        assert_same(inputs, whole)
    with pytest.raises(safe.LimitError, match="least sizes"):
        prepare(messages, version, sizing=sizing, max_tokens=text)


@pytest.mark.parametrize("seconds", [(0, 4, 8, 12), (0, 1, 2, 15)])
def test_max_tokens_uses_the_room_and_keeps_the_frames(seconds, tmp_path):
    """Qwen3-VL writes the times into the text, where 10.0 takes a token more than 8.5."""
    with av.open(path := str(tmp_path / "clip.mkv"), "w") as file:
        stream = file.add_stream("mpeg4", rate=1)
        stream.width, stream.height = 160, 96
        for second in seconds:
            frame = av.VideoFrame.from_ndarray(np.zeros((96, 160, 3), np.uint8))
            frame.pts = second
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    messages = [turn("user", {"video": path, "nframes": 4}), ANSWER]
    whole = prepare(messages)
    assert_same(prepare(messages, max_tokens=whole["input_ids"].numel()), whole)
    inputs = prepare(messages, max_tokens=200)
    assert 170 <= inputs["input_ids"].numel() <= 200 < whole["input_ids"].numel()
    assert words_of(shared_processor("3"), inputs) == words_of(shared_processor("3"), whole)


def test_max_tokens_respects_what_a_part_asks_and_each_conversation():
    picture = Image.new("RGB", (320, 320))
    fixed = {"image": picture, "resized_height": 128, "resized_width": 128}
    parts = [fixed, {"image": picture, "min_pixels": 192 * 192}, {"image": picture}]
    batch = [[turn("user", *parts), ANSWER], [turn("user", parts[2]), ANSWER]]
    whole = prepare(batch)
    least = whole["input_ids"].shape[1] - 200 + 36 + 4
    grids = prepare(batch, max_tokens=least)["image_grid_thw"]
    assert grids[:3, 1].tolist() == [8, 12, 4] and grids[3, 1] > 12
    with pytest.raises(safe.LimitError, match="conversation 0"):
        prepare(batch, max_tokens=least - 1)
    with pytest.raises(safe.RequestError, match="max_tokens"):
        prepare(batch, max_tokens=0)


def test_max_tokens_reports_a_placeholder_once():
    repairs, options = [], safe.Options(on_unreadable="placeholder")
    parts = [{"video": "absent.mp4"}, {"image": Image.new("RGB", (400, 400))}]
    messages = [turn("user", *parts), ANSWER]
    limit = prepare(messages, options=options)["input_ids"].numel() - 50
    inputs = prepare(messages, options=options, on_repair=repairs.append, max_tokens=limit)
    assert inputs["input_ids"].numel() <= limit and [r.kind for r in repairs] == ["placeholder"]


@pytest.mark.parametrize("version", ["2.5", "3"])
def test_a_transform_changes_the_pixels_alone(version, root):
    messages = [turn("user", {"image": "a.jpg"}, {"video": "c.mp4", "fps": 1.5}), ANSWER]
    seen = []

    def mirror(pixels):
        seen.append(pixels.clone())
        return 255 - pixels.flip(-1)

    plain = prepare(messages, version, root=root, **SMALL)
    mirrored = prepare(messages, version, root=root, transform=mirror, **SMALL)
    assert [(len(each), each.shape[1], each.dtype) for each in seen] == [
        (frames, 3, torch.uint8) for frames in (1, 4)
    ]
    patch_size = shared_processor(version).image_processor.patch_size
    part = {"video": root / "c.mp4", "fps": 1.5, **SMALL}
    frames, metadata = safe.fetch_video(part, patch_size, return_video_metadata=True)
    by_hand = [{"image": 255 - seen[0][0].flip(-1)}, {"video": (255 - frames.flip(-1), metadata)}]
    assert_same(mirrored, prepare([turn("user", *by_hand), ANSWER], version))
    assert [key for key in plain if not torch.equal(plain[key], mirrored[key])] == [
        "pixel_values",
        "pixel_values_videos",
    ]
    for wrong in (
        lambda pixels: pixels.float(),
        lambda pixels: pixels[..., :32],
        lambda _: None,
        3,
    ):
        with pytest.raises(safe.RequestError, match="transform"):
            prepare(messages, version, root=root, transform=wrong, **SMALL)


def test_a_pair_is_a_video_everywhere(short_clips):
    part = {"video": short_clips[2], "video_start": 1, "video_end": 3, "nframes": 4, **SMALL}
    (frames, metadata), rate = safe.fetch_video(part, 16, True, True)
    before = copy.deepcopy(metadata)
    for same in (frames, frames.byte(), frames.numpy(), frames / 255):
        (again, told), again_rate = safe.fetch_video({"video": (same, metadata)}, 16, True, True)
        assert torch.equal(again, frames) and told == metadata == before and again_rate == rate
    record = {"messages": [{"role": "user", "content": "<video>"}, ANSWER]}
    right = prepare([turn("user", part), ANSWER])
    for column in ({"video": (frames, metadata)}, {"videos": [(frames, metadata)]}):
        assert_same(prepare(record | column, max_tokens=right["input_ids"].numel()), right)

    odd = (frames[:3, :, :50], {**metadata, "frames_indices": metadata["frames_indices"][:3]})
    cropped, told = safe.fetch_video({"video": odd, **SMALL}, 16, return_video_metadata=True)
    assert (
        cropped.shape[2] % 32 == 0
        and told["frames_indices"][2:] == odd[1]["frames_indices"][2:] * 2
    )
    for cause, pair in {
        "3 indices": (frames, odd[1]),
        "needs fps": (frames, {}),
        "0 to 255": (frames - 300, metadata),
        "T x 3 x H x W": (np.moveaxis(frames.numpy(), 1, 3), metadata),
    }.items():
        with pytest.raises(safe.InvalidElementError, match=cause):
            safe.fetch_video({"video": pair})

"""What `run` does for frames and pictures that reach a processor from the program's own hands."""

import copy
import random
import re

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks.transformers import adapter, metadata, tensors
from qwen_vl_safe._image.twins import original_of
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._loader import returned
from tests.frameworks import media
from tests.frameworks.adapting import applied
from tests.support.calls import chat
from tests.support.encoding import encode

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
from examples.tiny_qwen import make_processor  # noqa: E402

VIDEO, IMAGE = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("video", "image"))
needs_kernels = pytest.mark.skipif(bool(why_unavailable()), reason="needs the kernels")


@pytest.fixture(scope="module")
def part(tmp_path_factory):
    """20 frames of 20 s."""
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    encode(path, range(100), ms=range(0, 20_000, 200), size=(96, 64))
    return {"type": "video", "video": str(path), "fps": 1, "min_pixels": 20_000}


@pytest.fixture
def under_run(monkeypatch, tmp_path):
    monkeypatch.setenv("QWEN_VL_SAFE_HOSTS", "transformers")
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    with applied((*adapter.HOOKS, *metadata.HOOKS)):
        yield tmp_path / "ledger"


def stamps(processor, inputs):
    text = processor.decode(inputs["input_ids"][0])
    return [float(each) for each in re.findall(r"<([\d.]+) seconds>", text)]


@pytest.mark.parametrize(
    "keywords",
    [{}, {"do_sample_frames": False, "fps": [1.0]}, {"videos_kwargs": {"do_resize": False}}],
)
def test_qwen3_gets_every_frame_at_its_time(under_run, part, keywords, caplog):
    processor = make_processor()
    for _ in range(2):
        _, videos = safe.process_vision_info(chat(part), image_patch_size=16)
        inputs = processor(text=[VIDEO], videos=videos, return_tensors="pt", **keywords)
    right = safe.prepare_inputs(processor, chat(part))
    assert torch.equal(inputs["pixel_values_videos"], right["pixel_values_videos"])
    assert (
        stamps(processor, inputs) == stamps(processor, right) and stamps(processor, right)[-1] > 19
    )
    (line,) = media.ledger_lines(under_run, "repair")
    kept = 20 if "fps" in keywords else 4
    assert f"all 20, the last at 19.8 s, and not {kept}, the last at 0.8 s" in line["cause"]
    assert caplog.text.count(line["cause"]) == 1 and line["source"] == part["video"]


@pytest.mark.parametrize("with_keywords", [False, True])
def test_qwen2_5_gets_the_rate(under_run, part, with_keywords):
    _, videos, keywords = safe.process_vision_info(chat(part, part | {"fps": 2}), True)
    processor, keywords = make_processor("Qwen2_5_VL"), keywords if with_keywords else {}
    inputs = processor(text=[VIDEO * 2], videos=videos, **keywords)
    assert list(map(float, inputs["second_per_grid_ts"])) == pytest.approx([2, 1])


@pytest.mark.parametrize(
    "copied", [torch.clone, torch.Tensor.byte, lambda video: video[torch.arange(20) * 7 % 20]]
)
def test_a_copy_is_laid_on_the_same_times_even_if_it_is_shuffled(under_run, part, copied):
    processor, frames = make_processor(), safe.fetch_video(part, 16)
    original, copy = (processor(text=[VIDEO], videos=[each]) for each in (frames, copied(frames)))
    assert stamps(processor, copy) == stamps(processor, original)
    assert stamps(processor, copy)[-1] > 19


def test_frames_of_unknown_or_doubtful_times_get_none(under_run):
    pictures = [media.picture(number) for number in range(4)]
    slow = safe.fetch_video({"video": pictures, "sample_fps": 1})
    assert returned.times_of(slow.clone()).sample_fps == 1
    for other in (slow[:2], slow[[0, 0, 1, 2]], 255 - slow):
        assert returned.times_of(other) is None
    quick = safe.fetch_video({"video": pictures, "sample_fps": 8})
    assert returned.times_of(quick).sample_fps == 8
    assert returned.times_of(quick.clone()) is None


def test_upstreams_keywords_may_come_with_no_video(under_run):
    images, videos, keywords = safe.process_vision_info(chat({"image": media.picture(1)}), True)
    processor = make_processor("Qwen2_5_VL")
    assert "pixel_values" in processor(text=[IMAGE], images=images, videos=videos, **keywords)


def test_a_video_processor_that_is_called_by_itself_gets_them_too(under_run, part):
    processor, frames = make_processor(), safe.fetch_video(part, 16)
    grid = processor.video_processor(videos=[[frames]])["video_grid_thw"]
    assert grid[0][0] == 10
    assert (processor.image_processor(images=None, videos=[frames])["video_grid_thw"] == grid).all()


def test_a_processor_loads_equal_paths_of_one_call_once(under_run, tmp_path, monkeypatch):
    processor = make_processor()
    if not hasattr(processor, "prepare_inputs_layout"):
        pytest.skip("this release loads them in its image processor")
    media.picture(1, (333, 250)).save(path := str(tmp_path / "a.jpg"))
    given = {"text": [IMAGE] * 3, "images": [[path]] * 3, "return_tensors": "pt"}
    pixels = processor(**given)["pixel_values"]
    assert [line["items"] for line in media.ledger_lines(under_run, "loaded")] == [1]
    monkeypatch.setenv("QWEN_VL_SAFE_REUSE_BYTES", "0")
    assert torch.equal(processor(**given)["pixel_values"], pixels)


def test_the_callers_own_word_stands(under_run, part):
    processor, frames = make_processor(), safe.fetch_video(part, 16)
    own = {"fps": 100.0, "total_num_frames": 20, "frames_indices": list(range(20))}
    for keywords in (
        {"do_sample_frames": True},
        {"fps": 12},
        {"num_frames": 6, "fps": None},
        {"video_metadata": [own], "do_sample_frames": False},
    ):
        ours, unknown = (
            processor(text=[VIDEO], videos=[each], **keywords) for each in (frames, 255 - frames)
        )
        assert ours["input_ids"] == unknown["input_ids"]
    assert not media.ledger_lines(under_run, "repair")


@needs_kernels
@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen2_5_VL"])
def test_frames_of_floats_give_the_processors_own_bits(part, family):
    video_processor = make_processor(family).video_processor
    frames = safe.fetch_video(part, video_processor.patch_size)
    videos = [frames, frames[..., 3:], frames - 1, frames + 0.5, frames * 2, frames / 255]

    def values():
        keywords = {"do_sample_frames": False, "return_tensors": "pt"}
        return [video_processor([each], **keywords)["pixel_values_videos"] for each in videos]

    expected = values()
    with applied(adapter.HOOKS):
        assert all(map(torch.equal, values(), expected))


@needs_kernels
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_repeated_image_is_decoded_and_resized_once(tmp_path, monkeypatch, suffix):
    media.picture(1, (333, 250)).save(path := str(tmp_path / f"a.{suffix}"))
    table = datasets.Dataset.from_dict({"image": [path]}).cast_column("image", datasets.Image())
    processor = make_processor().image_processor

    def values():
        images = [table[0]["image"] for _ in range(4)]
        facts = [(type(each), each.format, each.filename, dict(each.info)) for each in images]
        images[2].putpixel((100, 100), (1, 2, 3))
        pixels = processor([*images, path, path], return_tensors="pt")["pixel_values"]
        images[0].paste(0, (0, 0, 50, 50))
        return facts, pixels

    facts, pixels = values()
    with applied(adapter.HOOKS):
        processor(media.picture(2, (50, 50)))  # for its self-test
        resized, resize = [], tensors.interpolate
        monkeypatch.setattr(
            tensors, "interpolate", lambda *given: resized.append(1) or resize(*given)
        )
        ours = values()
        assert ours[0] == facts and torch.equal(ours[1], pixels)
        if not transformers.__version__.startswith("4."):  # where Pillow does the resizing
            assert len(resized) == 4  # as loaded, as edited, as loaded again, and by path
        monkeypatch.setattr("qwen_vl_safe._frameworks.media._hold_to_limits", None)
        assert torch.equal(values()[1], pixels)


@pytest.fixture
def for_grpo(monkeypatch):
    monkeypatch.setattr(adapter, "has_online_trainer", lambda: True)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and list(ours) == list(theirs)
    for name, value in theirs.items():
        assert type(ours[name]) is type(value), name
        assert value == ours[name] if isinstance(value, list) else (value == ours[name]).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_batch_with_equal_rows_gives_the_processors_own_result(tmp_path, for_grpo, seed):
    paths = [str(tmp_path / f"{number}.jpg") for number in range(3)]
    for number, path in enumerate(paths):
        media.picture(number, (90 + 70 * number, 100)).save(path)
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    processor = make_processor()

    def result():
        chance = random.Random(seed)
        prompts = [chance.choices(range(3), k=chance.randint(1, 2)) for _ in range(3)]
        rows = chance.choices(prompts, k=7)
        load = paths.__getitem__ if seed % 2 else lambda number: table[number]["image"]
        images = copy.deepcopy([list(map(load, row)) for row in rows])
        texts = [IMAGE * len(row) + chance.choice(["Who?", "Who?", "And where?"]) for row in rows]
        if seed % 4 == 2:
            images[-1][0].paste(0, (0, 0, 30, 30))
        if seed % 4 == 3:  # the images still come in turn
            texts[0], texts[-1] = texts[0] + IMAGE, texts[-1].replace(IMAGE, "", 1)
        padded = {"padding": True, "padding_side": "left"}
        settings = [{}, {**padded, "return_tensors": "pt"}, {**padded, "return_tensors": "np"}]
        return processor(text=texts, images=images, **settings[seed % 3])

    theirs = result()
    with applied(adapter.HOOKS):
        for _ in range(2):
            assert_same(ours := result(), theirs)
            ours["pixel_values"][:] = 0


@needs_kernels
def test_the_generations_of_a_prompt_cost_one_copy_of_its_image(tmp_path, for_grpo, monkeypatch):
    processor = make_processor()
    if not hasattr(processor, "prepare_inputs_layout"):
        pytest.skip("this release has no call that all processors share")
    media.picture(1, (333, 250)).save(path := str(tmp_path / "a.jpg"))
    table = datasets.Dataset.from_dict({"image": [path]}).cast_column("image", datasets.Image())
    with applied(adapter.HOOKS):
        images = copy.deepcopy([[image] for image in table[[0] * 8]["image"]])
        batches, run = [], tensors.in_one_pass
        monkeypatch.setattr(
            tensors, "in_one_pass", lambda *given: batches.append(len(given[2])) or run(*given)
        )
        inputs = processor(text=[IMAGE] * 8, images=images)
    assert batches == [1] and len(inputs["image_grid_thw"]) == 8
    assert len({id(original_of(image)) for (image,) in images}) == 1
    assert inputs["input_ids"][0] is not inputs["input_ids"][1]


def test_a_caller_never_gets_the_tensor_that_a_processor_shares(under_run, tmp_path):
    processor = make_processor()
    if not hasattr(processor, "prepare_inputs_layout"):
        pytest.skip("this release loads them in its image processor")
    media.picture(1, (333, 250)).save(path := str(tmp_path / "a.jpg"))
    before = processor(text=[IMAGE], images=[path])["pixel_values"]
    processor.image_processor.fetch_images(path).numpy()[:] = 0
    processor.prepare_inputs_layout(images=[path])[0][0].numpy()[:] = 0
    assert torch.equal(processor(text=[IMAGE], images=[path])["pixel_values"], before)

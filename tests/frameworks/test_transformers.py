"""The adapter beside the host's own code. Whole programs under `run` are in frameworks/."""

import base64
import importlib
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks import hooks
from qwen_vl_safe._frameworks.hooks import locate
from qwen_vl_safe._frameworks.transformers.adapter import HOOKS
from qwen_vl_safe._kernels import why_unavailable
from tests.frameworks import media
from tests.support.barcode import codes_of
from tests.support.libraries import backend_works, torchcodec_works
from tests.support.server import reply

transformers = pytest.importorskip("transformers")
image_utils = pytest.importorskip("transformers.image_utils")
video_utils = pytest.importorskip("transformers.video_utils")
needs_torchcodec = pytest.mark.skipif(not torchcodec_works(), reason="the host needs torchcodec")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return media.plant(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="module")
def processor():
    from examples.tiny_qwen import make_processor

    return make_processor()


@pytest.fixture
def adapt(monkeypatch, tmp_path):
    """Applies the hooks until the test ends, and returns the ledger's folder."""

    def apply():
        monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
        for hook in HOOKS:
            if locate(hook.module):
                module = importlib.import_module(hook.module)
                class_name, _, name = hook.function.rpartition(".")
                owner = getattr(module, class_name) if class_name else module
                original = getattr(owner, name, None)
                hook._apply(module)
                applied.append((owner, name, original))
        return tmp_path / "ledger"

    applied = []
    yield apply
    for owner, name, original in reversed(applied):
        if original is not None:
            hooks._rebind_everywhere(name, getattr(owner, name), original)
            setattr(owner, name, original)


def inputs_for(processor, *paths, **keywords):
    parts = [
        {"type": kind, kind: str(path)}
        for path in paths
        for kind in ["video" if str(path).endswith(".mp4") else "image"]
    ]
    return processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **keywords,
    )


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]), key


def test_every_hook_fits_the_installed_version():
    assert [hook.misfit_in_source() for hook in HOOKS] == [None] * len(HOOKS)


@pytest.mark.parametrize("names", [media.GOOD_IMAGES, media.GOOD_VIDEOS])
def test_good_files_give_the_hosts_bits(processor, files, adapt, names):
    if names == media.GOOD_VIDEOS and not (torchcodec_works() or backend_works("torchvision")):
        pytest.skip("the host has no decoder")
    paths = [files / name for name in names]
    theirs = inputs_for(processor, *paths)
    ledger = adapt()
    assert_same(inputs_for(processor, *paths), theirs)
    (line,) = media.ledger_lines(ledger)
    assert (line["event"], line["items"]) == ("loaded", len(names))


@pytest.mark.parametrize("backend", ["pyav", pytest.param("torchcodec", marks=needs_torchcodec)])
@pytest.mark.parametrize("name", media.GOOD_VIDEOS)
def test_load_video_keeps_each_backends_form(files, adapt, backend, name):
    theirs, their_metadata = video_utils.load_video(str(files / name), fps=2, backend=backend)
    adapt()
    ours, metadata = video_utils.load_video(str(files / name), fps=2, backend=backend)
    assert type(ours) is type(theirs) and np.array_equal(ours, theirs)
    assert metadata.video_backend == "qwen_vl_safe"
    for key in ("total_num_frames", "fps", "duration", "height", "width", "frames_indices"):
        assert np.array_equal(metadata[key], their_metadata[key]), key


@pytest.mark.skipif(bool(why_unavailable()), reason="the kernels are not built")
@pytest.mark.parametrize("do_resize", [True, False])
@pytest.mark.parametrize("name", ["Qwen2VLImage", "Qwen2VLVideo", "Qwen3VLVideo"])
def test_pixel_values_take_the_one_pass(adapt, monkeypatch, name, do_resize):
    from qwen_vl_safe._kernels import patches as patch_kernel

    on_torch = "Fast" if "Image" in name and transformers.__version__ < "5" else ""
    part = getattr(transformers, f"{name}Processor{on_torch}")(patch_size=16)
    keywords = {"do_resize": do_resize, "return_tensors": "pt"}
    sizes = [(101, 150), (70, 64), (101, 150)] if do_resize else [(96, 128), (64, 64)]
    items = [media.picture(code, size) for code, size in enumerate(sizes)]
    if "Video" in name:
        items = [np.stack([item, np.flipud(item)] * 2) for item in items]
        keywords["do_sample_frames"] = False
    theirs = part(items, **keywords)
    adapt()
    written, patches = [], patch_kernel.patches
    monkeypatch.setattr(patch_kernel, "patches", lambda *a: written.append(a[0]) or patches(*a))
    assert_same(part(items, **keywords), theirs)
    assert len(written[-1]) == len(items)
    written.clear()
    monkeypatch.setenv("QWEN_VL_SAFE_KERNELS", "0")
    assert_same(part(items, **keywords), theirs)
    assert not written


def test_cut_files_are_repaired_and_named(processor, files, adapt):
    ledger = adapt()
    inputs = inputs_for(processor, *(files / name for name in media.CUT))
    assert len(inputs["image_grid_thw"]) == 3 and len(inputs["video_grid_thw"]) == 1
    assert len(media.ledger_lines(ledger, "repair")) == len(media.CUT)
    assert media.files_named(ledger, "repair") == set(media.CUT)


def test_a_cut_videos_frames_are_those_that_the_metadata_names(processor, files, adapt):
    adapt()
    frames, metadata = processor.video_processor.fetch_videos(str(files / "cut.mp4"))
    assert 0 < metadata.total_num_frames < media.FRAMES
    assert codes_of(frames) == list(metadata.frames_indices)


@pytest.mark.parametrize("pillow_overlooks_cuts", [False, True])
def test_a_mended_image_is_turned_as_the_whole_one_is(
    tmp_path, adapt, monkeypatch, pillow_overlooks_cuts
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pillow_overlooks_cuts)
    exif = Image.Exif()
    exif[0x0112] = 6
    media.picture(0).save(path := tmp_path / "turned.jpg", exif=exif)
    whole = np.asarray(image_utils.load_image(str(path)))
    media.cut(path)
    ledger = adapt()
    mended = np.asarray(image_utils.load_image(str(path)))
    assert np.array_equal(mended[:, -100:], whole[:, -100:]) and (mended[:, 0] == 128).all()
    assert media.files_named(ledger, "repair") == {"turned.jpg"}


@pytest.mark.parametrize("name", ["load_image", "load_image_as_tensor"])
@pytest.mark.parametrize("tag", [None, 1, 3, 6])
def test_a_jpeg_comes_back_in_the_hosts_form(tmp_path, adapt, name, tag):
    if not hasattr(image_utils, name):
        pytest.skip("this release lacks it")
    (exif := Image.Exif()).update({0x0112: tag} if tag else {})
    media.picture(0).save(path := str(tmp_path / "photo.jpg"), exif=exif)
    theirs = getattr(image_utils, name)(path)
    adapt()
    ours = getattr(image_utils, name)(path)
    assert type(ours) is type(theirs) and np.array_equal(ours, theirs)
    assert ours.stride() == theirs.stride() if torch.is_tensor(ours) else ours.info == theirs.info


def test_urls_and_base64(processor, files, adapt, server):
    data = (files / "photo.jpg").read_bytes()
    theirs = inputs_for(processor, files / "photo.jpg")
    ledger = adapt()
    text = base64.b64encode(data).decode()
    for source in (
        text,
        f"data:image/jpeg;base64,{text}",
        server.url("/photo.jpg", reply(body=data)),
    ):
        assert_same(inputs_for(processor, source), theirs)
    inputs_for(processor, server.url("/cut.mp4", reply(body=(files / "cut.mp4").read_bytes())))
    assert media.files_named(ledger, "repair") == {"cut.mp4"}


@pytest.mark.parametrize("name", ["bad.jpg", "bad.mp4"])
def test_what_cannot_be_repaired(processor, tmp_path, adapt, monkeypatch, name):
    ledger = adapt()
    with pytest.raises(safe.MediaNotFoundError, match=name):
        inputs_for(processor, tmp_path / name)
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(safe.DecodeError, match=name):
        inputs_for(processor, tmp_path / name)
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    inputs = inputs_for(processor, tmp_path / name)
    assert inputs.get("pixel_values", inputs.get("pixel_values_videos")).unique().numel() <= 3
    lines = media.ledger_lines(ledger, "refusal", "repair")
    assert [line["kind"] for line in lines] == ["MediaNotFoundError", "DecodeError", "placeholder"]


def test_forms_that_the_adapter_does_not_know_go_to_the_host(files, adapt):
    ledger = adapt()
    assert image_utils.load_image(Image.new("L", (8, 8))).mode == "RGB"
    with pytest.raises(TypeError, match="Incorrect format"):
        video_utils.load_video("rtsp://camera.invalid/stream")
    with pytest.raises(ValueError, match="mutually exclusive"):
        video_utils.load_video(str(files / "bt709.mp4"), num_frames=4, fps=2)
    assert not ledger.exists()


def test_the_image_column_of_a_table(files, adapt):
    datasets = pytest.importorskip("datasets")
    rows = [{"path": str(files / name), "bytes": None} for name in media.GOOD_IMAGES]
    rows.append({"path": "stored.jpg", "bytes": (files / "cut.jpg").read_bytes()})
    table = datasets.Dataset.from_dict({"image": rows}).cast_column("image", datasets.Image())
    theirs = [table[number]["image"] for number in range(3)]
    ledger = adapt()
    *ours, mended = (row["image"] for row in table)
    assert ours == theirs and ours[0].filename == theirs[0].filename
    assert mended.size == Image.open(io.BytesIO(rows[-1]["bytes"])).size
    assert media.files_named(ledger, "repair") == {"stored.jpg"}

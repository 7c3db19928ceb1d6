"""The adapter beside the framework's own code. Whole programs under `run` are in real/."""

import base64
import io
import random
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks.transformers import tensors
from qwen_vl_safe._frameworks.transformers.adapter import HOOKS
from qwen_vl_safe._image import libjpeg
from qwen_vl_safe._kernels import why_unavailable
from tests.frameworks import media
from tests.frameworks.adapting import applied
from tests.support import footage, pngs
from tests.support.barcode import codes_of
from tests.support.calls import forbid
from tests.support.encoding import encode
from tests.support.libraries import backend_works, torchcodec_works
from tests.support.server import reply, stall

transformers = pytest.importorskip("transformers")
image_utils = pytest.importorskip("transformers.image_utils")
video_utils = pytest.importorskip("transformers.video_utils")
needs_torchcodec = pytest.mark.skipif(
    not torchcodec_works(), reason="the framework needs torchcodec"
)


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
        undoing.enter_context(applied(HOOKS))
        return tmp_path / "ledger"

    with ExitStack() as undoing:
        yield apply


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
def test_good_files_give_the_frameworks_bits(processor, files, adapt, names, tmp_path):
    paths = [files / name for name in names]
    if names == media.GOOD_VIDEOS and not torchcodec_works():
        if not backend_works("torchvision"):
            pytest.skip("the framework has no decoder")
        paths = [tmp_path / name for name in names]  # it misreads rotation and colour tags
        for path in paths:
            encode(path, range(media.FRAMES))
    theirs = inputs_for(processor, *paths)
    ledger = adapt()
    assert_same(inputs_for(processor, *paths), theirs)
    (line,) = media.ledger_lines(ledger)
    assert (line["event"], line["items"]) == ("loaded", len(names))


@pytest.mark.parametrize("backend", ["pyav", pytest.param("torchcodec", marks=needs_torchcodec)])
@pytest.mark.parametrize("place", ["file", "URL"])
def test_load_video_keeps_each_backends_form(tmp_path, server, adapt, backend, place):
    encode(path := tmp_path / "a.mp4", range(media.FRAMES))
    source = str(path) if place == "file" else server.url("/a.mp4", reply(body=path.read_bytes()))
    theirs, their_metadata = video_utils.load_video(source, fps=2, backend=backend)
    adapt()
    ours, metadata = video_utils.load_video(source, fps=2, backend=backend)
    assert type(ours) is type(theirs) and np.array_equal(ours, theirs)
    assert metadata.video_backend == "qwen_vl_safe"
    for key in ("total_num_frames", "fps", "duration", "height", "width", "frames_indices"):
        assert np.array_equal(metadata[key], their_metadata[key]), key


def test_the_default_backend_gives_a_rotated_video_upright(tmp_path, adapt):
    encode(path := tmp_path / "a.mp4", range(8), rotate=90)
    adapt()
    frames, metadata = video_utils.load_video(str(path), num_frames=2)
    assert (metadata.height, metadata.width) == frames.shape[1:3] == (120, 160)
    assert codes_of(torch.from_numpy(frames).permute(0, 3, 1, 2)) == [0, 4]


@pytest.mark.parametrize("backend", ["pyav", "torchcodec"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_gives_the_frames_of_the_times_that_it_names(
    tmp_path, adapt, backend, suffix
):
    ms = [*range(0, 2000, 40), *range(2000, 8000, 200)]
    encode(path := tmp_path / f"a.{suffix}", range(len(ms)), ms=ms)
    adapt()
    frames, metadata = video_utils.load_video(str(path), num_frames=8, backend=backend)
    if backend == "pyav":
        frames = torch.from_numpy(frames).permute(0, 3, 1, 2)
    shown = [ms[code] / 1000 for code in codes_of(frames)]
    assert np.allclose(shown, metadata.timestamps, atol=0.25) and shown[-1] > 6


def test_a_download_with_a_timeout_and_one_in_a_column_are_repaired(files, adapt, server):
    datasets, ledger = pytest.importorskip("datasets"), adapt()
    cut = (files / "cut.jpg").read_bytes()
    assert image_utils.load_image(server.url("/a.jpg", stall, reply(body=cut)), 0.3).width == 320
    pytest.importorskip("fsspec").filesystem("memory").pipe("/cells/b.jpg", cut)
    cell = {"path": "memory://cells/b.jpg", "bytes": None}
    assert datasets.Image().decode_example(cell).width == 320
    assert media.files_named(ledger, "repair") == {"a.jpg", "b.jpg"}


@pytest.mark.parametrize("indices", [[0, 0, 3, 3, 9], [2, 70, 75, 400], [8, 2, 5], [-1, 4]])
def test_pyav_gives_each_frame_once_and_none_past_the_end(tmp_path, adapt, indices):
    encode(path := tmp_path / "a.mp4", range(media.FRAMES))

    def load():
        return video_utils.load_video(
            str(path), backend="pyav", sample_indices_fn=lambda metadata: indices
        )

    theirs, their_metadata = load()
    adapt()
    ours, metadata = load()
    assert np.array_equal(ours, theirs) and metadata.frames_indices == their_metadata.frames_indices


def test_every_kind_of_image_gives_the_frameworks_bits(tmp_path, adapt):
    on_torch = "Fast" if transformers.__version__ < "5" else ""
    budget = {"shortest_edge": 32 * 32, "longest_edge": 200 * 200}
    part = getattr(transformers, f"Qwen2VLImageProcessor{on_torch}")(patch_size=16, size=budget)
    paths = list(map(str, media.plant_image_kinds(tmp_path)))

    def results():
        loaded = [*part.fetch_images(paths), *map(image_utils.load_image, paths)]
        return part([*loaded, *map(Image.open, paths)], return_tensors="pt")

    theirs = results()
    ledger = adapt()
    assert_same(results(), theirs)
    assert not media.ledger_lines(ledger, "repair")


def test_an_animation_gives_its_first_frame(processor, tmp_path, adapt):
    first, second = (media.picture(code, (64, 64)).convert("P") for code in (0, 1))
    first.save(tmp_path / "still.gif")
    first.save(tmp_path / "moving.gif", save_all=True, append_images=[second])
    adapt()
    assert_same(*(inputs_for(processor, tmp_path / name) for name in ("moving.gif", "still.gif")))


def inputs_for_lists(processor, *videos, **keywords):
    chats = [[{"role": "user", "content": [{"type": "video", "video": v}]}] for v in videos]
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "padding": True}
    return processor.apply_chat_template(
        chats, **settings, **{"do_sample_frames": False} | keywords
    )


def test_a_lists_bad_frames_take_their_neighbours(processor, tmp_path, adapt):
    frames = media.frame_list(tmp_path)
    theirs = inputs_for_lists(processor, mended := media.spoil(frames))
    ledger = adapt()
    assert_same(inputs_for_lists(processor, mended), theirs)
    assert not media.ledger_lines(ledger, "repair")
    assert_same(inputs_for_lists(processor, frames), theirs)
    assert_same(inputs_for_lists(processor, [None, *frames[1:]]), theirs)
    lines = media.ledger_lines(ledger, "repair", "refusal")
    assert [line["kind"] for line in lines] == ["frames_replaced"] * 2


def test_a_lists_cut_frame_is_completed_and_an_odd_one_resized(processor, tmp_path, adapt):
    frames = [str(tmp_path / f"{number}.png") for number in range(3)]
    for path, code, size in zip(frames, (0, 1, 2), ((96, 64), (96, 64), (50, 40)), strict=True):
        media.picture(code, size).save(path)
    whole = np.asarray(Image.open(frames[1]))
    media.cut(tmp_path / "1.png")
    adapt()
    (video,), _ = processor.video_processor._decode_and_sample_videos([[frames]], None)
    assert video.shape == (3, 3, 64, 96)
    assert np.array_equal(video[1, :, :25].permute(1, 2, 0), whole[:25])
    assert torch.equal(video[1, :, 42:], video[0, :, 42:])


@pytest.mark.parametrize("length", [0, 3])
def test_a_list_without_frames(processor, files, tmp_path, adapt, monkeypatch, length):
    adapt()
    dead, clip = [str(tmp_path / "absent.jpg")] * length, str(files / "bt709.mp4")
    batches = [(dead,), (clip, dead), (dead, media.frame_list(tmp_path))]
    for videos in batches:
        with pytest.raises(safe.DecodeError if length else safe.EmptyVideoError):
            inputs_for_lists(processor, *videos)
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    results = [inputs_for_lists(processor, *videos) for videos in batches]
    if not length:
        results.append(inputs_for_lists(processor, clip, [], do_sample_frames=True))
    for inputs in results:
        tokens = (inputs["input_ids"] == processor.video_token_id).sum(1)
        assert tokens.tolist() == (inputs["video_grid_thw"].prod(1) // 4).tolist()
        assert 4 * tokens.sum() == len(inputs["pixel_values_videos"])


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


FAMILIES = ["Glm4v", "Ernie4_5_VLMoe", "PaddleOCRVL", "HunYuanVL", "Ovis2_5", "VideoLlama3"]
# These pad, or have another filter or layout. What matters is that their values stay their own.
UNLIKE_FAMILIES = ["Glm5Next", "Kimi_K25", "MuseGlimmer", "Cosmos3Edge", "GlmImage", "CLIP"]


@pytest.mark.skipif(bool(why_unavailable()), reason="the kernels are not built")
@pytest.mark.parametrize("name", FAMILIES + UNLIKE_FAMILIES)
def test_other_families_take_the_one_pass_if_it_gives_their_bits(adapt, monkeypatch, name):
    from qwen_vl_safe._kernels import patches as patch_kernel

    class_name = f"{name}ImageProcessor{'Fast' if transformers.__version__ < '5' else ''}"
    if not hasattr(transformers, class_name):
        pytest.skip("this transformers lacks the family")
    part, chance = getattr(transformers, class_name)(), np.random.default_rng(0)
    sizes = [(101, 150), (448, 448), (460, 700), (101, 150)]
    items = [Image.fromarray(chance.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]
    theirs, settings = part(items, return_tensors="pt"), dict(vars(part))
    adapt()
    part(items, return_tensors="pt")  # the self-tests
    written, patches = [], patch_kernel.patches
    monkeypatch.setattr(patch_kernel, "patches", lambda *a: written.append(a[0]) or patches(*a))
    assert_same(part(items, return_tensors="pt"), theirs)
    assert vars(part) == settings
    if name in FAMILIES:
        assert [len(visuals) for visuals in written] == [len(items)]


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("seed", range(2))
def test_every_kind_of_png_gives_the_frameworks_bits(tmp_path, adapt, seed):
    datasets = pytest.importorskip("datasets")
    chance, paths = random.Random(seed), [str(tmp_path / f"{n}.png") for n in range(80)]
    for path in paths:
        Path(path).write_bytes(pngs.assemble(pngs.random_chunks(chance)))

    def results():
        for path in paths:
            cell = datasets.Image().decode_example({"path": path, "bytes": None})
            for image in (image_utils.load_image(path), cell):
                yield type(image), image.mode, image.size, image.tobytes(), image.info
            if hasattr(image_utils, "load_image_as_tensor"):
                tensor = image_utils.load_image_as_tensor(path)
                yield tensor.dtype, tensor.tolist()

    theirs = list(results())
    ledger = adapt()
    assert list(results()) == theirs
    assert not media.ledger_lines(ledger, "repair")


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
def test_a_jpeg_comes_back_in_the_frameworks_form(tmp_path, adapt, name, tag):
    if not hasattr(image_utils, name):
        pytest.skip("this release lacks it")
    (exif := Image.Exif()).update({0x0112: tag} if tag else {})
    media.picture(0).save(path := str(tmp_path / "photo.jpg"), exif=exif)
    theirs = getattr(image_utils, name)(path)
    adapt()
    ours = getattr(image_utils, name)(path)
    assert type(ours) is type(theirs) and np.array_equal(ours, theirs)
    if not torch.is_tensor(ours):
        assert ours.info == theirs.info
    elif tag in (None, 1):
        assert ours.stride() == theirs.stride()


JPEGS = {
    "baseline": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "grey": ("L", {}),
    "CMYK": ("CMYK", {}),
}


def load_by(way, path):
    if way.startswith("column"):
        feature = pytest.importorskip("datasets").Image(mode=way[7:] or None)
        return feature.decode_example({"path": str(path), "bytes": None})
    if not hasattr(image_utils, way):
        pytest.skip("this release lacks it")
    return getattr(image_utils, way)(str(path))


@pytest.mark.parametrize("kernels", ["0", "1"])
@pytest.mark.parametrize("way", ["load_image", "load_image_as_tensor", "column", "column RGB"])
def test_every_jpeg_is_verified_as_it_is_decoded(tmp_path, adapt, monkeypatch, way, kernels):
    monkeypatch.setenv("QWEN_VL_SAFE_KERNELS", kernels)
    theirs = {}
    for kind, (mode, settings) in JPEGS.items():
        for tag, byte_order in [(None, "<"), (1, ">"), (6, "<"), (7, ">")]:
            (exif := Image.Exif()).update({0x0112: tag} if tag else {})
            exif.endian = byte_order
            path = tmp_path / f"{kind}{tag}.jpg"
            media.picture(0).convert(mode).save(path, exif=exif, **settings)
            theirs[path] = load_by(way, path)
    is_tensor = way == "load_image_as_tensor"
    is_ours = not is_tensor or tensors._decodes_like_pillow(image_utils.load_image_as_tensor)
    ledger = adapt()
    for path, right in theirs.items():
        with monkeypatch.context() as patch:
            if is_ours and not (is_tensor and "CMYK" in path.name):
                forbid(patch, libjpeg, "read_scans")
            ours = load_by(way, path)
        assert type(ours) is type(right) and np.array_equal(ours, right)
        data = path.read_bytes()
        path.write_bytes(footage.repeated(data, len(data) - 400, len(data) - 100))
        load_by(way, path)
    assert media.files_named(ledger, "repair") == {path.name for path in theirs}


def test_a_png_with_two_orientations_is_turned_as_the_framework_turns_it(tmp_path, adapt):
    header, *rest = pngs.random_chunks(random.Random(0), 2, 8, 56, 28, False, extras=False)
    blocks = [(b"eXIf", pngs.exif_block(tag)) for tag in (6, 1)]
    (path := tmp_path / "twice.png").write_bytes(pngs.assemble([header, *blocks, *rest]))
    theirs = load_by("load_image_as_tensor", path)
    adapt()
    assert torch.equal(load_by("load_image_as_tensor", path), theirs)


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


def test_forms_that_the_adapter_does_not_know_go_to_the_framework(files, adapt):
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
    assert [(each.format, each.info) for each in ours] == [(t.format, t.info) for t in theirs]
    assert mended.size == Image.open(io.BytesIO(rows[-1]["bytes"])).size
    assert media.files_named(ledger, "repair") == {"stored.jpg"}


def test_a_list_of_images_in_a_table_is_loaded_once(files, adapt):
    datasets = pytest.importorskip("datasets")
    rows = [[str(files / name) for name in media.GOOD_IMAGES], [], [None], None]
    table = datasets.Dataset.from_dict({"images": rows})
    table = table.cast_column("images", datasets.Sequence(datasets.Image()))
    theirs = list(table)
    ledger = adapt()
    assert list(table) == theirs
    assert [line["items"] for line in media.ledger_lines(ledger)] == [len(media.GOOD_IMAGES)]

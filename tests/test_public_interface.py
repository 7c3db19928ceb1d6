"""Programs are written against these names. They may be added to, and never changed."""

import dataclasses
import inspect

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main

LOADING = "*, options=None, on_repair=None"
SKIPPING = "*, ledger=None, max_failure_rate=0.05, catch=()"
SIGNATURES = {
    "process_vision_info": "conversations, return_video_kwargs=False, return_video_metadata=False, "
    f"image_patch_size=14, {LOADING}",
    "fetch_video": "ele, image_patch_size=14, return_video_sample_fps=False, "
    f"return_video_metadata=False, {LOADING}, image_factor=None",
    "fetch_image": f"ele, image_patch_size=14, {LOADING}, size_factor=None",
    "fetch_audio": f"ele, {LOADING}",
    "process_audio_info": f"conversations, use_audio_in_video, {LOADING}",
    "process_mm_info": "conversations, use_audio_in_video, return_video_kwargs=False, "
    f"return_video_metadata=False, image_patch_size=14, {LOADING}",
    "extract_vision_info": "conversations",
    "smart_resize": "height, width, factor=28, min_pixels=None, max_pixels=None",
    "load_vision": "conversations, *, image_patch_size, options=None",
    "prepare_inputs": f"processor, conversations, {LOADING}, add_generation_prompt=False, "
    "sizing='upstream', labels=None, root=None, max_tokens=None, transform=None, compact=False, "
    "**processor_kwargs",
    "ChatDataset": "records, processor, *, root=None, convert=None, lengths=None, pack_to=None, "
    "ledger=None, **keywords",
    "Collator": "processor, *, config=None, padding_free=False, pad_to_multiple_of=None, "
    "blank_image=False",
    "accept_compact": "model, processor",
    "count_vision_tokens": "conversations, *, image_patch_size=None, processor=None, "
    "sizing='upstream', options=None, root=None, max_tokens=None, **part_defaults",
    "fetch_frames": f"video, timestamps, tolerance_s=None, {LOADING}",
    "SafeDataset": f"dataset, {SKIPPING}, group=None, seed=0",
    "safe_map": f"transform, records, {SKIPPING}, keep_count=True",
    "check_dataset": "path, *, root=None, options=None, depth='load', image_patch_size=14, "
    "report=None, write_clean=None, shard=(0, 1), workers=None, ray=False, host=None, "
    "processor=None, max_tokens=None, lengths=None, write_repaired=None, convert=None, "
    "html=None, **part_defaults",
    "open_video": f"source, {LOADING}",
    "install": "*, hosts=('qwen_vl_utils',), skip=False",
}
FIELDS = {
    "Repair": "kind source detail lost",
    "VisionInputs": "conversations images videos video_metadata repairs",
    "Frames": "data seconds indices",
    "Finding": "record severity kind source detail line episodes dataset",
}
TYPES = ("Options", "Video", "VideoKwargs", "VideoMetadata")
DEFAULTS = {
    "max_damage": 0.75,
    "on_unreadable": "raise",
    "backends": None,
    "isolate": False,
    "threads": None,
    "timeout_s": 300,
    "resize": "exact",
    "kernels": True,
    "dtype": "float32",
    "frame_tolerance_s": 0,
    "exif_orientation": None,
    "frame_list_sizes": "pypi",
    "appearance": None,
    "sample_by": None,
    "reuse_bytes": 256 * 2**20,
    "cache_dir": None,
    "cache_max_bytes": 50 * 10**9,
    "max_download_bytes": 4 * 2**30,
    "max_source_pixels": 178_956_970,
    "max_list_frames": 10_000,
    "max_output_bytes": 8 * 2**30,
    "allowed_hosts": None,
    "allowed_folders": None,
}
PARENTS = {
    "VisionError": "Exception",
    **dict.fromkeys(
        ("RequestError", "BackendUnavailableError", "TooManyFailuresError", "MediaError"),
        "VisionError",
    ),
    **dict.fromkeys(
        ("InvalidElementError", "MediaNotFoundError", "EmptyVideoError", "DecodeError"),
        "MediaError",
    ),
    **dict.fromkeys(("DownloadError", "LimitError", "MediaTimeoutError"), "MediaError"),
}
PART_FLAGS = "--patch-size --fps --nframes --max-pixels --video-start --video-end"
PART_FLAGS += " --max-frames --min-pixels"
FLAGS = {
    "preview": f"--output --record --dataset --root --convert {PART_FLAGS}",
    "cache": "--clear",
    "doctor": "--help",
    "bench": f"--all --threads --rounds --dataloader --output {PART_FLAGS}",
    "check": "--root --report --write-clean --quick --full --shard --workers --ray "
    f"--for --processor --max-tokens --lengths --write-repaired --convert --html {PART_FLAGS}",
    "report": "PATH --all",
    "run": "--ledger --hosts --skip --skip-always",
}


def test_names():
    assert set(safe.__all__) == {*SIGNATURES, *FIELDS, *PARENTS, *TYPES}
    assert set(safe.__all__) <= set(dir(safe)) and not hasattr(safe, "absent")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(safe, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_records_options_and_errors():
    for name, fields in FIELDS.items():
        assert [field.name for field in dataclasses.fields(getattr(safe, name))] == fields.split()
    assert dataclasses.asdict(safe.Options()) == DEFAULTS
    assert {name: getattr(safe, name).__bases__[0].__name__ for name in PARENTS} == PARENTS


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert set(FLAGS[name].split()) <= set(capsys.readouterr().out.split())

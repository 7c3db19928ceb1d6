"""Files that earlier releases wrote. They are never edited; a new version adds new ones."""

import dataclasses
import pickle
import typing
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._cli.bench.results import Run
from qwen_vl_safe._cli.main import main
from tests.support.calls import python

STORED = Path(__file__).parent / "stored"


def test_ledger_v1(capsys):
    assert main(["report", str(STORED / "ledger-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "1 skip and 1 repair" in out
    assert "record 1 (id b): absent.jpg: no such file [MediaNotFoundError]" in out
    assert "record 0 (id a): cut.jpg: the JPEG is cut off" in out


def test_check_report_v1(capsys):
    assert main(["report", str(STORED / "check-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "record 1 (line 2): /tmp/data/absent.jpg: no such file" in out
    assert "3 records with 3 images and videos: 2 usable, 1 unusable" in out
    assert "Video seconds: min 6" in out and "did not finish" not in out


@pytest.mark.parametrize("version", [1, 2])
def test_benchmark(tmp_path, version):
    run = Run.load(STORED / f"bench-v{version}.json")
    assert run.results[0].entry("ours").max_error == 0 and "| ours fast" in run.markdown()
    run.save(tmp_path / "again.json")
    assert Run.load(tmp_path / "again.json") == run


@pytest.mark.parametrize("name", ["ledger-v1.jsonl", "check-v1.jsonl"])
def test_a_later_version_is_refused_rather_than_misread(tmp_path, capsys, name):
    (tmp_path / name).write_text(
        (STORED / name).read_text().replace('"version": 1', '"version": 99')
    )
    assert main(["report", str(tmp_path)]) == 2
    assert "upgrade qwen-vl-safe" in capsys.readouterr().err


def unpickled(name, release="0.1.0"):
    return pickle.loads((STORED / f"pickles-{release}" / f"{name}.pickle").read_bytes())


def test_pickled_options(videos):
    default, chosen = unpickled("options")
    assert default == safe.Options() and hash(default) == hash(safe.Options())
    assert chosen == safe.Options(
        dtype="uint8", backends="pyav", exif_orientation=False, timeout_s=20, allowed_hosts="a.test"
    )
    assert safe.fetch_video({"video": videos("frames_2.mp4")}, options=chosen).dtype == torch.uint8
    assert dataclasses.replace(chosen, threads=1).kernels is True  # a field that it predates


def test_pickled_dataset():
    dataset = unpickled("dataset")
    assert [dataset[index] for index in range(3)] == ["a", "b", "c"]
    dataset.dataset = {0: "a", 1: "b", 9: "c"}  # it was told to catch KeyError
    assert dataset[2] in ("a", "b")


def test_pickled_values():
    repair, error, frames = unpickled("repair"), unpickled("error"), unpickled("frames")
    assert repair == safe.Repair("truncated", "cut.jpg", "the JPEG is cut off", 0.25)
    assert type(error) is safe.MediaNotFoundError and str(error).endswith("part 0): no such file")
    assert (frames.data.shape, frames.seconds, frames.indices) == ((2, 3, 2, 2), [0, 0.04], [])
    assert unpickled("finding").episodes == (1, 2)
    assert unpickled("vision-inputs").repairs == [repair]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "count"), [("0.1.0", 39), ("09f47a6", 44)])
def test_pickled_functions_and_classes_in_a_fresh_process(release, count):
    code = (
        "import pickle, sys; found = pickle.load(open(sys.argv[1], 'rb')); import qwen_vl_safe\n"
        "print(sum(each is getattr(qwen_vl_safe, name) for name, each in found.items()))"
    )
    done = python("-c", code, STORED / f"pickles-{release}/callables.pickle")
    assert done.stdout == f"{count}\n", done.stderr


def test_pickled_options_keep_what_was_left_unset():
    default = safe.Options()
    chosen = {"backends": "pyav", "exif_orientation": False, "allowed_hosts": "a.test"}
    assert unpickled("options", "09f47a6") == [
        default,
        safe.Options(exif_orientation=True),
        safe.Options(backends=("pyav", "torchcodec", "decord", "torchvision")),
        safe.Options(dtype="uint8", timeout_s=20, cache_dir="clips", **chosen),
    ]


def test_a_pickled_instance_of_every_class():
    values, errors = unpickled("values", "09f47a6"), unpickled("errors", "09f47a6")
    assert values.pop("VideoMetadata")["fps"] == 25 and values.pop("VideoKwargs")["fps"] == [2]
    assert str(errors.pop("raised")) == "absent.jpg: no such file"
    for name, value in (values | errors).items():
        assert type(value) is getattr(safe, name)
    assert values["Frames"].indices == [0, 1] and values["Finding"].dataset == "train.jsonl"
    assert values["VisionInputs"].repairs == [values["Repair"]]
    assert unpickled("readers", "09f47a6") == safe.vision_process.VIDEO_READER_BACKENDS


def test_pickled_datasets_and_their_groups():
    dataset, derived = unpickled("dataset", "09f47a6"), unpickled("derived-dataset", "09f47a6")
    dataset.dataset = {0: "a", 1: "b", 9: "c"}  # record 0 is a group of its own
    assert [dataset[index] for index in range(3)] == ["a", "b", "b"]
    assert list(derived) == ["d", "a", "b"]
    assert list(map(derived._group, range(3))) == [True, False, True]


def test_pickled_collator():
    pytest.importorskip("transformers")
    batch = unpickled("collator", "09f47a6")([{"input_ids": [1, 2]}, {"input_ids": [3]}])
    assert batch["input_ids"].tolist() == [[1, 2], [3, 7]]


@pytest.mark.parametrize("name", [*safe.__all__, *safe._UPSTREAM_HELPERS])
def test_a_new_pickle_names_only_the_package(name):
    definition = getattr(safe, name)
    assert definition.__module__ == "qwen_vl_safe"
    assert pickle.loads(pickle.dumps(definition)) is definition
    if dataclasses.is_dataclass(definition):  # argument parsers are built from these
        assert typing.get_type_hints(definition).keys() >= definition.__dataclass_fields__.keys()

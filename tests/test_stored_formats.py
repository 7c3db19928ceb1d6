"""Files that earlier releases wrote. They are never edited; a new version adds new ones."""

import dataclasses
import pickle
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._bench.results import Run
from qwen_vl_safe.cli.main import main
from tests.support.calls import python

STORED = Path(__file__).parent / "stored"


def test_ledger_v1(capsys):
    assert main(["report", str(STORED / "ledger-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "1 skips and 1 repairs" in out
    assert "record 1 (id b): absent.jpg: no such file [MediaNotFoundError]" in out
    assert "record 0 (id a): cut.jpg: the JPEG is cut off" in out


def test_check_report_v1(capsys):
    assert main(["report", str(STORED / "check-v1.jsonl")]) == 0
    out = capsys.readouterr().out
    assert "record 1 (line 2): /tmp/data/absent.jpg: no such file" in out
    assert "3 records with 3 images and videos: 2 usable, 1 unusable" in out
    assert "Video seconds: min 6" in out and "did not finish" not in out


def test_benchmark_v1(tmp_path):
    run = Run.load(STORED / "bench-v1.json")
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


def unpickled(name):
    return pickle.loads((STORED / "pickles-0.1.0" / f"{name}.pickle").read_bytes())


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


def test_pickled_functions_and_classes_in_a_fresh_process():
    code = (
        "import pickle, sys; found = pickle.load(open(sys.argv[1], 'rb')); import qwen_vl_safe\n"
        "print(sum(each is getattr(qwen_vl_safe, name) for name, each in found.items()))"
    )
    done = python("-c", code, STORED / "pickles-0.1.0/callables.pickle")
    assert done.stdout == "39\n", done.stderr

import platform
import re
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from benchmarks import tables
from benchmarks.model_inputs import SuiteBench
from qwen_vl_safe._cli.bench import measure as measuring
from qwen_vl_safe._cli.bench.measure import measure
from qwen_vl_safe._cli.bench.results import Run
from qwen_vl_safe._cli.bench.synthetic import texture
from qwen_vl_safe._cli.bench.workload import Workload, options_for
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._request.geometry import Size
from tests.support.calls import ROOT, python
from tests.support.libraries import backend_works, torchcodec_works


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    rows = {
        line.split()[0]: line
        for line in reversed(capsys.readouterr().out.splitlines())  # the backends come first
        if line.startswith("  ")
    }
    for name in ("pyav", "torchcodec", "decord", "torchvision"):
        assert rows[name].endswith("works") if backend_works(name) else "pip install" in rows[name]


@pytest.mark.parametrize(("name", "marked"), [("plain.mp4", False), ("zeroed_plain.mkv", True)])
def test_preview_of_a_video(videos, tmp_path, capsys, name, marked):
    assert (
        main(["preview", videos(name), "-o", str(tmp_path / "sheet.png"), "--nframes", "12"]) == 0
    )
    out = capsys.readouterr().out
    assert (
        "12 frames of 392x280" in out
        and "840 tokens" in out
        and ("frames_replaced" in out) == marked
    )
    below_caption = np.asarray(Image.open(tmp_path / "sheet.png"))[100:]
    assert ((below_caption == (255, 150, 50)).all(2).sum() > 1000) == marked


def test_preview_of_an_image_a_list_and_a_bad_file(images, tmp_path, capsys):
    out = ["-o", str(tmp_path / "sheet.png")]
    assert main(["preview", images("cut_half_baseline.jpg"), *out]) == 0
    assert main(["preview", images("baseline.jpg"), images("empty.jpg"), *out]) == 0
    assert main(["preview", images("html_error.jpg"), *out]) == 1
    assert main(["preview", out[1], *out]) == 2
    captured = capsys.readouterr()
    assert (
        "image of 308x252; 99 tokens" in captured.out
        and "2 frames" in captured.out
        and "HTML" in captured.err
    )


def test_preview_of_a_dataset_asks_for_a_record(tmp_path, capsys):
    (tmp_path / "train.jsonl").write_text('{"image": "photo.jpg"}\n')
    assert main(["preview", str(tmp_path / "train.jsonl")]) == 2
    assert "--record N" in capsys.readouterr().err


@pytest.mark.slow
def test_bench(videos, tmp_path, capsys, monkeypatch):
    # With more cores, it would start dozens of DataLoader workers.
    monkeypatch.setattr("qwen_vl_safe._cli.bench.results.usable_cores", lambda: 1)
    arguments = [
        videos("plain.mp4"),
        "--rounds",
        "1",
        "--nframes",
        "4",
        "-o",
        str(tmp_path),
        "--dataloader",
        "--all",
    ]
    assert main(["bench", *arguments]) == 0
    run = Run.load(tmp_path / "results.json")
    (result,) = run.results
    assert result.entry("ours").max_error == 0 and result.entry("ours fast").mean_error < 0.5
    assert result.entry("peer pyav") and result.entry("floor") and run.dataloader
    assert set(result.stages_s["exact"]) == {"index", "decode", "convert", "resize"}
    captured = capsys.readouterr()
    assert run.markdown() in captured.out and max(map(len, run.markdown().splitlines())) <= 100
    assert (tmp_path / "results.png").exists() or "pip install matplotlib" in captured.err


@pytest.mark.slow
def test_bench_takes_images_and_folders_of_frames(tmp_path, capsys, upstream):
    (frames := tmp_path / "frames").mkdir()
    for number in range(4):
        texture(Size(90, 120), number).save(frames / f"{number}.jpg")
    texture(Size(90, 120)).save(image := tmp_path / f"$\\a_{'long ' * 30}$.png")
    output = tmp_path / "out"
    assert main(["bench", str(image), str(frames), "--rounds", "1", "-o", str(output)]) == 0
    results = Run.load(output / "results.json").results
    assert [result.shape[0] for result in results] == [1, 4]
    for result in results:
        assert [entry.contender for entry in result.timed()] == ["ours", "upstream"]
    first, *others, last = capsys.readouterr().out.splitlines()
    assert first.endswith("times as fast as qwen_vl_utils over 2 paths, with the same pixels.")
    assert max(map(len, [first, *others])) <= 100
    assert "results.json" in last and str(output) in last


@pytest.mark.slow
def test_bench_does_not_blame_us_for_what_upstream_cannot_load(tmp_path, upstream):
    texture(Size(90, 120)).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:-2000])
    ours, theirs = measure(
        Workload("cut", {"image": str(path)}), 1, 1, ["ours", "upstream"]
    ).entries
    assert ours.cpu_s and "truncated" in theirs.problem


def test_bench_does_not_sample_a_folder(tmp_path, capsys):
    texture(Size(90, 120)).save(tmp_path / "0.jpg")
    assert main(["bench", str(tmp_path), "--nframes", "2"]) == 2
    assert "leave out --nframes" in capsys.readouterr().err


def test_bench_reuses_nothing(monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_REUSE_BYTES", "1000000")
    assert options_for(1).reuse_bytes == 0


@pytest.mark.slow
@pytest.mark.skipif(not torchcodec_works(), reason="needs torchcodec")
def test_wrong_frames_get_no_speed(videos, upstream):
    workload = Workload("avi", {"video": videos("h264_bframes.avi")})
    ours, theirs = measure(workload, 1, 1, ["ours", "upstream torchcodec"]).entries
    assert ours.cpu_s and not theirs.cpu_s and "wrong frames" in theirs.problem


@pytest.mark.slow
def test_no_contender_always_follows_the_same_one(videos, monkeypatch):
    order, names = [], ["ours", "ours fast", "floor", "ours (one thread)"]
    monkeypatch.setattr(measuring, "_time", lambda _, entry: order.append(entry.contender))
    result = measure(
        Workload("clip", {"video": videos("plain.mp4")}), 2, 6, names, bench=SuiteBench
    )
    assert [entry.problem for entry in result.entries] == [None] * 4
    assert sorted(order) == sorted(names * 6)
    for name in names:
        assert len({before for before, after in pairwise(order) if after == name}) > 1


@pytest.mark.slow
def test_demo():
    done = python(ROOT / "examples/demo.py")
    assert "frame3.jpg: truncated" in done.stdout and "EmptyVideoError" in done.stdout, done.stderr


@pytest.mark.slow
def test_time_to_model_inputs(images, upstream):
    pytest.importorskip("transformers")
    workload = Workload("list", {"video": [images("baseline.jpg")] * 3}, 16)
    result = measure(
        workload, 1, 1, ["inputs: ours", "inputs: upstream", "upstream"], bench=SuiteBench
    )
    assert result.entry("inputs: ours").max_error == 0
    assert result.baseline("inputs: ours") is result.entry("inputs: upstream") is not None
    assert result.warm == (platform.libc_ver()[0] == "glibc")


def test_every_table_has_its_place_in_the_docs():
    run = Run.load(ROOT / "tests/stored/bench-v1.json")
    page = tables.PAGE.read_text()
    assert set(re.findall(r"<!-- (\w+) -->", page)) == {*tables.sections(run), "end"}


def test_bench_never_times_a_cache_hit(videos, tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_CACHE_DIR", str(tmp_path))
    result = measure(Workload("clip", {"video": videos("plain.mp4")}), 1, 1, ["ours"])
    assert result.entry("ours").cpu_s and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run", "check", "report", "preview", "doctor", "bench", "cache"])
def test_the_example_in_a_commands_help_is_accepted(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(f"qwen_vl_safe._cli.{name}.execute", lambda _: 7)
    with pytest.raises(SystemExit):
        main([name, "--help"])
    (example,) = capsys.readouterr().out.partition("Example: qwen-vl-safe ")[2].splitlines()
    assert main(example.split()) == 7

"""However a check is run, its findings are those of a plain run."""

import json
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import processes
from tests.support.calls import ROOT, command
from tests.support.server import reply, stall

NAMES = ["good.jpg", "absent.jpg", "cut.jpg", "good.jpg", "page.jpg"]


def write(folder, sources):
    (path := folder / "data.jsonl").write_text(
        "".join(json.dumps({"image": each}) + "\n" for each in sources)
    )
    return path


@pytest.fixture
def dataset(folder):
    return write(folder, [f"media/{name}" for name in NAMES * 12])


@pytest.mark.slow
def test_shards(dataset):
    plain = list(safe.check_dataset(dataset))
    reports = [dataset.parent / f"reports/{index}.jsonl" for index in range(3)]
    shards = [
        each
        for index in range(3)
        for each in safe.check_dataset(dataset, shard=(index, 3), report=reports[index])
    ]
    assert len(plain) == 36 and sorted(shards, key=lambda each: each.record) == plain
    assert (
        "60 records with 60 images and videos: 36 usable, 24 unusable"
        in command("report", reports[0].parent).stdout
    )


@pytest.fixture
def ray_on_loopback(monkeypatch):
    with socket.socket() as dead_end:
        # Even with usage reporting off, Ray asks the clouds' metadata addresses where it runs.
        # A proxy that refuses every connection keeps those requests on this machine.
        dead_end.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead_end.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1,localhost")
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv(
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"
        )  # read on import: loopback only
        ray = pytest.importorskip("ray")
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        yield
        ray.shutdown()


@pytest.mark.slow
def test_ray(dataset, ray_on_loopback, tmp_path):
    there, here = tmp_path / "there.html", tmp_path / "here.html"
    on_ray = list(safe.check_dataset(dataset, ray=True, html=there))
    assert on_ray == list(safe.check_dataset(dataset, html=here, workers=1))
    assert there.read_bytes() == here.read_bytes()


@pytest.mark.slow
def test_killed_half_way_and_resumed(folder, server, jpeg):
    good, reached = reply(body=jpeg()), threading.Event()

    def slow(handler):  # so that a progress mark falls due
        threading.Event().wait(0.7)
        good(handler)

    def halt(handler):
        threading.Event().wait(0.7)
        reached.set()
        stall(handler)

    local = [f"media/{name}" for name in NAMES * 4]
    path = write(
        folder, [server.url("/first", slow), *local, server.url("/middle", halt, good), *local]
    )
    arguments = ["check", path, "--workers", "1", "--report", report := folder / "report.jsonl"]
    with subprocess.Popen([sys.executable, "-m", "qwen_vl_safe", *arguments], cwd=ROOT) as process:
        assert reached.wait(200)
        process.kill()
    assert "did not finish" in command("report", report).stdout
    with report.open("a") as file:
        file.write('{"format": "qwen-vl-safe-check", "torn')
    resumed = list(safe.check_dataset(path, report=report, write_clean=folder / "clean.jsonl"))
    assert len(server.requests["/first"]) == 1
    assert resumed == list(safe.check_dataset(path, report=folder / "plain.jsonl"))
    assert command("report", report).stdout == command("report", folder / "plain.jsonl").stdout
    assert len((folder / "clean.jsonl").read_text().splitlines()) == 42 - 16


@pytest.mark.slow
def test_command_line(folder):
    path = write(folder, ["good.jpg", "cut.jpg"])
    lost = command("check", path, "--workers", 1)
    assert lost.returncode == 1 and "--root DIR" in lost.stdout and "2/2 records" in lost.stderr
    rooted = command("check", path, "--root", folder / "media", "--workers", 1)
    assert rooted.returncode == 0 and "Vision tokens per record: min 99" in rooted.stdout
    assert "record 1 (line 2)" in rooted.stdout and "--root" not in rooted.stdout
    assert command("check", path, "--shard", "2/2").returncode == 2
    assert command("check", folder / "absent.json").returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exhausted", "abandoned"])
def test_no_worker_outlives_its_scan(dataset, ending):
    before = set(processes.child_pids())
    findings = safe.check_dataset(dataset, workers=1)
    next(findings)
    (worker,) = set(processes.child_pids()) - before
    list(findings) if ending == "exhausted" else findings.close()
    assert not psutil.pid_exists(worker)

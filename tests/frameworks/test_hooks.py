"""How adapters reach a program. The framework here is a small fake, so no process imports torch."""

import os
import sys
from types import ModuleType

import pytest

from qwen_vl_safe import DecodeError, RequestError, install
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._frameworks.hooks import Hook
from qwen_vl_safe._frameworks.install import framework_names, hooks_of
from qwen_vl_safe._frameworks.known import DISTRIBUTIONS
from tests.support.calls import ROOT, command, python

VIDEO_UTILS = """
class FrameTimestampError(ValueError): pass
def decode_video_frames(video_path, timestamps, tolerance_s, backend=None, as_hdr=False):
    return "the framework's"
"""
PROGRAM = """
import multiprocessing, sys

def probe():
    from lerobot.datasets.reader import decode_video_frames
    print(hasattr(decode_video_frames, "__wrapped__"), "torch" in sys.modules, flush=True)

if __name__ == "__main__":
    if "late" in sys.argv:
        import lerobot.datasets.reader
    if "install" in sys.argv:
        import qwen_vl_safe
        qwen_vl_safe.install(hosts=["lerobot"])
        qwen_vl_safe.install(hosts="lerobot")
    probe()
    worker = multiprocessing.get_context("spawn").Process(target=probe)
    worker.start()
    worker.join()
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    (datasets := tmp_path / "lerobot" / "datasets").mkdir(parents=True)
    (datasets.parent / "__init__.py").touch()
    (datasets / "video_utils.py").write_text(VIDEO_UTILS)
    (datasets / "reader.py").write_text("from .video_utils import decode_video_frames")
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    return tmp_path


def under_run(*arguments, flags=()):
    done = command("run", *flags, "--", sys.executable, *arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_run_adapts_a_framework_in_every_process(site):
    done = under_run(site / "program.py")
    assert (done.stdout, done.stderr) == ("True False\n" * 2, "")


@pytest.mark.parametrize("when", ["early", "late"])
def test_install_does_so_too(site, when):
    done = python(site / "program.py", "install", when)
    assert (done.stdout, done.stderr) == ("True False\n" * 2, "")


def test_only_the_frameworks_that_are_named(site):
    assert under_run(site / "program.py", flags=["--hosts", "unsloth,transformers"]).stdout == (
        "False False\n" * 2
    )
    done = command("run", "--hosts", "lerobot", "sh", "-c", "echo $PYTHONPATH")
    assert "_startup" in done.stdout and "_shim" not in done.stdout


@pytest.mark.parametrize("hosts", ["trl", [], None, ["lerobot", 3], [[]]])
def test_unknown_frameworks(hosts):
    with pytest.raises(RequestError, match="llamafactory"):
        install(hosts=hosts)
    assert "QWEN_VL_SAFE_HOSTS" not in os.environ


def test_frameworks_go_by_the_names_that_check_has_for_them():
    assert framework_names(["swift", "qwen-vl-finetune"]) == ["qwen_vl_utils", "transformers"]


def test_nothing_is_imported_early_and_an_existing_sitecustomize_runs(site):
    (site / "sitecustomize.py").write_text("print('theirs'); MARK = 1")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, 'qwen_vl_safe' in sys.modules)"
    nested = ["-m", "qwen_vl_safe", "run", "--", sys.executable, "-c", code]
    assert under_run("-u", *nested).stdout.endswith("theirs\n1 False\n")


def test_a_python_without_this_package_says_so_and_goes_on(site):
    code = "import sys; sys.modules['qwen_vl_safe'] = None; import lerobot.datasets.reader"
    assert "cannot import this package" in under_run("-c", code).stderr


def test_threads_may_import_upstream_together():
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def load(_):\n"
        "    from qwen_vl_utils import process_vision_info\n"
        "    return process_vision_info.__module__\n"
        "print(set(ThreadPoolExecutor(4).map(load, range(4))))"
    )
    assert under_run("-c", code).stdout == "{'qwen_vl_safe'}\n"


def test_the_table_names_every_package_that_is_hooked():
    hooked = {hook.package for adapter in framework_names("all") for hook in hooks_of(adapter)}
    assert set(DISTRIBUTIONS) == hooked


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (None, "decode_video_frames is gone"),
        ("", "decode_video_frames is gone"),
        (VIDEO_UTILS.replace("timestamps", "times"), "no longer takes timestamps"),
        (VIDEO_UTILS.replace("FrameTimestampError", "Late"), "FrameTimestampError is gone"),
    ],
)
def test_a_moved_hook_gives_one_warning(site, source, problem, monkeypatch):
    module = site / "lerobot" / "datasets" / "video_utils.py"
    module.unlink()
    if source is not None:
        module.write_text(source)
    name = "lerobot.datasets" if source is None else "lerobot.datasets.video_utils"
    (warning,) = under_run("-c", f"import {name}").stderr.splitlines()
    assert problem in warning and "neither repaired nor recorded" in warning
    monkeypatch.syspath_prepend(site)
    assert problem in hooks_of("lerobot")[0].misfit_in_source()


def test_an_argument_that_the_adapter_does_not_know_goes_to_the_framework(site):
    code = (
        "from lerobot.datasets.reader import decode_video_frames as decode\n"
        "for _ in 1, 2: print(decode('a.mp4', [0], 1, as_hdr=True))"
    )
    done = under_run("-c", code)
    assert done.stdout == "the framework's\n" * 2 and done.stderr.count("was given as_hdr") == 1


def hooked_method(adapter, decorator=""):
    module = ModuleType("framework")
    parameters = {"": "self, ", "@staticmethod": "", "@classmethod": "cls, "}[decorator]
    exec(f"class Framework:\n  {decorator}\n  def half({parameters}n): return 1 / n", vars(module))
    Hook("framework", "Framework.half", ("n",), adapter)._apply(module)
    return module.Framework().half


@pytest.mark.parametrize("decorator", ["", "@staticmethod", "@classmethod"])
def test_a_method_of_any_sort_is_hooked(decorator, caplog):
    assert hooked_method(lambda call: -call(), decorator)(2) == -0.5 and not caplog.text


def test_an_adapter_that_fails_on_this_version_steps_aside(caplog):
    half = hooked_method(lambda call: call()["images"])
    with pytest.raises(ZeroDivisionError):
        half(0)
    assert not caplog.text
    assert half(2) == half(2) == 0.5 and caplog.text.count("Framework.half gave TypeError") == 1


@pytest.mark.parametrize("error", [DecodeError, MemoryError])
def test_an_adapters_verdict_and_a_machine_fault_stand(error):
    def adapter(call):
        raise error

    with pytest.raises(error):
        hooked_method(adapter)(2)


def test_doctor_lists_frameworks_and_survives_a_broken_library(site, monkeypatch, capsys):
    def broken(*_, **__):
        raise TypeError("reformat() got an unexpected keyword")

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr("qwen_vl_safe._cli.bench.synthetic.encode", broken)
    (site / "llamafactory.py").touch()
    (site / "qwen_vl_utils.py").write_text("def fetch_video(ele): pass")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    rows = {line.split()[0]: line for line in out.splitlines() if line.startswith("  ")}
    assert "cannot be checked: TypeError: reformat()" in out and "pyarrow" in rows
    assert rows["lerobot"].endswith("the adapter fits") and "does not fit" in rows["llamafactory"]
    assert "qwen_vl_utils.py:\n  it stays in charge" in out


def test_a_class_that_cannot_be_called_has_no_call_to_hook(caplog):
    module = ModuleType("older")
    module.Base = type("Base", (), {})
    Hook("older", "Base.__call__", ("images",), lambda call: None, optional=True)._apply(module)
    assert not caplog.text and not callable(module.Base())

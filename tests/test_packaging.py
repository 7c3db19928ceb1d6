"""The package as others install it, used outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import qwen_vl_safe as safe
from tests.support.calls import ROOT, python


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy(origin, tmp_path, videos):
    pytest.importorskip("hatchling")
    (source := tmp_path / "source").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "qwen_vl_safe", source / "qwen_vl_safe")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        python("-m", "pip", "wheel", *offline, "-w", tmp_path, source, check=True)
        (requirement,) = tmp_path.glob("qwen_vl_safe-*.whl")
    else:
        for step in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -m all",
        ):
            subprocess.run(["git", *step.split()], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    python(
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        site := tmp_path / "site",
        requirement,
        check=True,
    )
    shutil.rmtree(source)
    assert (site / "qwen_vl_safe/py.typed").exists()
    assert (site / f"qwen_vl_safe-{safe.__version__}.dist-info").is_dir()

    def run(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        done = python(site / "bin/qwen-vl-safe", *arguments, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    clip = videos("frames_3.mp4")
    probe = "import qwen_vl_utils as q, importlib.metadata as m\n"
    probe += "print(q.__file__, m.version('qwen_vl_utils'))"
    assert (
        run("run", "--", sys.executable, "-c", probe) == f"{site}/qwen_vl_safe/__init__.py 0.0.14\n"
    )
    assert "Wrote preview.png" in run("preview", clip)
    assert "1 usable" in run("check", clip, "--report", "report.jsonl")
    assert "1 usable" in run("report", "report.jsonl")
    assert "works" in run("doctor")
    assert "ours fast" in run("bench", clip, "--rounds", 1)


def test_optional_libraries_are_not_imported_until_needed(videos):
    code = (
        "import sys, qwen_vl_safe as s; print('torch' in sys.modules)\n"
        "from qwen_vl_safe import *; fetch_video({'video': sys.argv[1]})\n"
        "extras = 'torchvision torchcodec decord transformers fsspec pyarrow ray cv2 matplotlib'\n"
        "print(set(extras.split()) & set(sys.modules))"
    )
    assert python("-c", code, videos("frames_2.mp4")).stdout == "False\nset()\n"


@pytest.mark.parametrize(("module", "keywords"), [("pyarrow", {}), ("ray", {"ray": True})])
def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, module, keywords):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"{module}.parquet", raising=False)
    (path := tmp_path / "data").write_text("PAR1" if module == "pyarrow" else '{"image": "a.jpg"}')
    with pytest.raises(safe.BackendUnavailableError, match=f"pip install {module}"):
        list(safe.check_dataset(path, **keywords))


def test_prepare_inputs_without_a_processor():
    with pytest.raises(safe.RequestError, match="pip install transformers"):
        safe.prepare_inputs(None, [])

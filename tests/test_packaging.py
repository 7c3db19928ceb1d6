"""The package as others install it, used outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zlib

import pytest

import qwen_vl_safe as safe
from tests.support.calls import ROOT, python

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
NO_COMPILER = {**os.environ, "CC": "no-such-compiler"}
HAS_COMPILER = bool(shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0]))


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """What to give pip: a git URL, an sdist made from it, and a wheel made from that."""
    pytest.importorskip("setuptools", minversion="77")
    (source := (dist := tmp_path_factory.mktemp("dist")) / "source").mkdir()
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "qwen_vl_safe", source / "qwen_vl_safe", ignore=built)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        subprocess.run(["git", *step.split()], cwd=source, check=True, capture_output=True)
    build = "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])"
    python("-c", build, dist, cwd=source, check=True)
    (sdist,) = dist.glob("*.tar.gz")
    python("-m", "pip", "wheel", *OFFLINE, "--no-cache-dir", "-w", dist, sdist, check=True)
    (wheel,) = dist.glob("qwen_vl_safe-*-cp310-abi3-*.whl")
    return {"git": f"git+{source.as_uri()}", "sdist": sdist, "wheel": wheel}


def install(requirement, site, environment=None):
    pip = ("-m", "pip", "install", *OFFLINE, "--no-cache-dir", "--no-compile")
    python(*pip, "--target", site, requirement, env=environment, check=True)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_COMPILER, reason="no C compiler")
@pytest.mark.parametrize(
    ("origin", "environment", "path"),
    [
        ("git", None, "compiled kernels"),
        ("git", NO_COMPILER, "not built"),
        ("sdist", NO_COMPILER, "not built"),
        ("wheel", NO_COMPILER, "compiled kernels"),  # which the sdist built, with a compiler
    ],
    ids=["git", "git without a compiler", "sdist without a compiler", "wheel"],
)
def test_the_same_bits_with_a_compiler_and_without(
    origins, origin, environment, path, tmp_path, videos
):
    install(origins[origin], site := tmp_path / "site", environment)
    code = (
        "import sys, zlib, qwen_vl_safe as s, qwen_vl_safe._image.resize as r\n"
        "frames = s.fetch_video({'video': sys.argv[1]})\n"
        "print(s.__file__, zlib.crc32(frames.numpy()), r.describe_resizing(s.Options()))"
    )
    clip, variables = videos("frames_3.mp4"), {**os.environ, "PYTHONPATH": str(site)}
    done = python("-c", code, clip, cwd=tmp_path, env=variables)
    checksum = zlib.crc32(safe.fetch_video({"video": clip}).numpy())
    assert done.stdout.startswith(f"{site}/qwen_vl_safe/__init__.py {checksum} "), done.stderr
    assert path in done.stdout


@pytest.mark.slow
def test_installed_commands(origins, tmp_path, videos):
    install(origins["wheel"], site := tmp_path / "site")
    assert (site / "qwen_vl_safe/py.typed").exists() and not list(site.rglob("*.c"))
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
    assert "ours fast" in run("bench", clip, "--rounds", 1, "--all")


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


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "editable"])
def test_run_reaches_a_python_whose_launcher_replaces_pythonpath(origins, origin, tmp_path):
    python("-m", "venv", "--without-pip", prefix := tmp_path / "venv", check=True)
    source = origins["wheel"].with_name("source")
    requirement = ["--editable", source] if origin == "editable" else [origins["wheel"]]
    pip = ("-m", "pip", "install", *OFFLINE, "--no-cache-dir", "--ignore-installed")
    python(*pip, "--prefix", prefix, *requirement, env=NO_COMPILER, check=True)
    (datasets := tmp_path / "theirs/lerobot/datasets").mkdir(parents=True)
    (datasets / "video_utils.py").write_text(
        "FrameTimestampError = ValueError\n"
        "def decode_video_frames(video_path, timestamps, tolerance_s, backend): pass"
    )
    probe = (
        "import sys, importlib.metadata as metadata\n"
        "print([name for name in sys.modules if 'qwen' in name])\n"
        "from lerobot.datasets.video_utils import decode_video_frames\n"
        "print(hasattr(decode_video_frames, '__wrapped__'))\n"
        "print([each.version for each in metadata.distributions(name='qwen_vl_utils')])"
    )
    launcher = ["env", f"PYTHONPATH={tmp_path / 'theirs'}", prefix / "bin/python", "-c", probe]
    bare = subprocess.run(launcher, capture_output=True, text=True, cwd=tmp_path)
    assert (bare.stdout, bare.stderr) == ("[]\nFalse\n[]\n", "")
    ours = python("-m", "qwen_vl_safe", "run", "--", *launcher, cwd=tmp_path)
    assert (ours.stdout, ours.stderr) == ("['qwen_vl_safe_startup']\nTrue\n['0.0.14']\n", "")

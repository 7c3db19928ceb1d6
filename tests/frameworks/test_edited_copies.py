"""Copies of upstream that a project has edited. Each is made from the release that is installed."""

import json
import os
import pickle
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from qwen_vl_safe import vision_process
from qwen_vl_safe._frameworks.upstream.copies import CannotStandForError, read_copy
from qwen_vl_safe._frameworks.upstream.older import OlderVisionProcess
from qwen_vl_safe._frameworks.upstream.releases import Generation
from qwen_vl_safe._frameworks.upstream.source import Source
from tests.frameworks import media
from tests.support.calls import ROOT, chat, command, python
from tests.support.encoding import encode

FEWER_FRAMES = ("FPS_MAX_FRAMES = 768", "FPS_MAX_FRAMES = 6")
FEWER_TOKENS = ("IMAGE_MAX_TOKEN_NUM = 16384", "IMAGE_MAX_TOKEN_NUM = 2 * IMAGE_MIN_TOKEN_NUM")
OTHER_CODE = ("return round(number / factor) * factor", "return factor")
PROGRAM = """
import importlib.metadata, json, sys
from {name} import fetch_image, fetch_video
image = fetch_image({{"image": sys.argv[1]}})
print(json.dumps([fetch_image.__module__, image.size, len(fetch_video({{"video": sys.argv[2]}}))]))
"""
# As setuptools installs a project whose package is not in a folder named src.
EDITABLE = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [{folder!r}]) if name == "qwen_vl_utils" else None

class AllButIt:
    def find_spec(self, name, target=None):
        return None if name == "qwen_vl_utils" else site.find_spec(name, target)

sys.meta_path.append(Finder())
site = sys.path_importer_cache.get({site!r}) or sys.path_hooks[-1]({site!r})
sys.path_importer_cache[{site!r}] = AllButIt()
"""


def installed(name):
    spec = PathFinder.find_spec(name)
    if spec is None:
        pytest.skip(f"needs {name}")
    return Path(spec.origin).parent


def copy_of(name, folder, *edits):
    package = folder / name
    shutil.copytree(installed(name), package, ignore=shutil.ignore_patterns("__pycache__"))
    for old, new in edits:
        (file,) = [file for file in package.rglob("*.py") if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))
    return package


def read(package):
    return read_copy(PathFinder.find_spec(package.name, [str(package.parent)]))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    media.picture(1).save(folder / "photo.jpg")
    encode(folder / "clip.mp4", range(140))  # 11.2 frames at 2 a second
    return folder / "photo.jpg", folder / "clip.mp4"


def under_run(script, *arguments, path=(), **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))}
    return command("run", "--", sys.executable, script, *arguments, env=environment | variables)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("qwen_vl_utils", "beside the script"),
        pytest.param("qwen_vl_utils", "editable", marks=pytest.mark.slow),
        pytest.param("qwen_omni_utils", "on the path", marks=pytest.mark.slow),
    ],
)
def test_constants_carry_over(tmp_path, files, name, place):
    folder = tmp_path if place == "beside the script" else tmp_path / "project"
    copy_of(name, folder, FEWER_FRAMES, FEWER_TOKENS)
    (tmp_path / "program.py").write_text(PROGRAM.format(name=name))
    path = [folder] if place == "on the path" else []
    if place == "editable":
        path = [tmp_path / "site"]
        path[0].mkdir()
        finder = EDITABLE.format(folder=str(folder), site=str(installed(name).parent))
        (path[0] / "sitecustomize.py").write_text(finder)
    done = under_run(tmp_path / "program.py", *files, path=path)
    assert done.stderr == "" and json.loads(done.stdout) == ["qwen_vl_safe", [84, 56], 6]


@pytest.mark.parametrize("name", ["qwen_vl_utils", "qwen_omni_utils"])
def test_other_code_stays_in_charge_and_one_line_says_so(tmp_path, name):
    (package := tmp_path / "site" / name).mkdir(parents=True)
    (package / "__init__.py").write_text("from .vision_process import fetch_video")
    (package / "vision_process.py").write_text("def fetch_video(ele): return 'theirs'")
    (metadata := tmp_path / "site" / f"{name}-0.0.3.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0.0.3\n")
    (script := tmp_path / "program.py").write_text(
        f"import importlib.metadata, multiprocessing, {name}.vision_process\n"
        f"print({name}.fetch_video(1), importlib.metadata.version('{name}'), flush=True)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )
    done = under_run(script, path=[package.parent])
    (line,) = done.stderr.splitlines()
    assert done.stdout == "theirs 0.0.3\n" * 2 and line.startswith(f"{package} stays in charge")
    refused = under_run(script, path=[package.parent], QWEN_VL_SAFE_ALLOWED_HOSTS="127.0.0.1")
    assert refused.stdout == "" and "cannot be held to allowed_hosts" in refused.stderr


@pytest.mark.slow
def test_what_was_set_before_install_carries_over_and_two_copies_do_not_mix(tmp_path):
    installed("qwen_vl_utils")
    copy_of("qwen_omni_utils", tmp_path, FEWER_FRAMES)
    program = (
        "import qwen_vl_utils.vision_process as early, qwen_vl_safe\n"
        "from qwen_vl_utils import fetch_video as load\n"
        "early.FPS = 0.5\n"
        "qwen_vl_safe.install()\n"
        "from qwen_vl_utils import vision_process as vl\n"
        "assert early is vl and load is qwen_vl_safe.fetch_video\n"
        "from qwen_omni_utils import vision_process as omni\n"
        "for each in vl, omni: print(each.__name__, each.FPS, each.FPS_MAX_FRAMES)"
    )
    done = python("-c", program, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert done.stdout.splitlines() == [
        "qwen_vl_safe.vision_process 0.5 768",
        "qwen_omni_utils.v2_5.vision_process 2.0 6",
    ]
    assert "its constants differ from those of qwen_vl_utils" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("from qwen_vl_safe import vision_process as v; v.FPS = 0.5", "qwen_vl_safe 0.5", ""),
        (
            "from qwen_vl_utils import vision_process as v; v.to_rgb = print",
            "qwen_vl_utils 2.0",
            "its functions were replaced",
        ),
    ],
)
def test_install_undoes_nothing_that_the_program_did(before, after, said):
    installed("qwen_vl_utils")
    program = (
        f"{before}; import qwen_vl_safe; qwen_vl_safe.install(); import qwen_vl_utils\n"
        "assert qwen_vl_utils.vision_process is v; print(qwen_vl_utils.__name__, v.FPS)"
    )
    done = python("-c", program)
    assert done.stdout == f"{after}\n" and said in done.stderr, done.stderr


def test_only_code_counts_as_code(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_FPS", "0.5")
    package = copy_of(
        "qwen_vl_utils",
        tmp_path,
        ("FPS = 2.0", "# FPS = 2.0\nFPS: float = float(os.environ.get('MY_FPS', 1))"),
        ("Returns the closest integer", "Gives the nearest integer"),
        ("(number: int, factor: int) -> int", "(\n    number: float,\n    factor,\n)"),
    )
    (package / "vision_process copy.py").write_text("a backup that no program can import")
    copy = read(package)
    assert (copy.generation, copy.constants["FPS"]) == (Generation.V0_0_13, 0.5)


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("qwen_vl_utils", OTHER_CODE, "vision_process.py differs"),
        ("qwen_vl_utils", ("    smart_resize,", "    to_rgb,"), "__init__.py differs"),
        ("qwen_vl_utils", ("FPS = 2.0", "FPS = torch.pi"), "NameError"),
        ("qwen_vl_utils", ("FPS = 2.0", "FPS = = 2"), "SyntaxError"),
        ("qwen_omni_utils", ("sr=SAMPLE_RATE", "sr=8000"), "audio_process.py differs"),
    ],
)
def test_an_edit_that_cannot_carry_over(tmp_path, name, edit, reason):
    with pytest.raises(CannotStandForError, match=reason):
        read(copy_of(name, tmp_path, edit))


def test_omnis_sample_rate_is_read(tmp_path):
    package = copy_of("qwen_omni_utils", tmp_path, ("SAMPLE_RATE=16000", "SAMPLE_RATE=8000"))
    assert read(package).audio_constants == {"SAMPLE_RATE": 8000}


def test_a_fingerprint_is_the_same_under_every_python(tmp_path):
    (file := tmp_path / "a.py").write_text("def f(a, *, b=None):\n    g(f'{a=}: {b:.3f}', -1, ())")
    assert Source(file).fingerprint() == "ae94f0ccdf4094e4"


@pytest.fixture
def older(monkeypatch):
    """With Video-R1's limits. Its real copy is in real/test_video_r1.py."""
    monkeypatch.setattr(vision_process, "MAX_PIXELS", 256 * 28 * 28)
    monkeypatch.setattr(vision_process, "VIDEO_MAX_PIXELS", 128 * 28 * 28)
    return lambda generation=Generation.V0_0_9: OlderVisionProcess("older", generation)


def test_an_older_release_keeps_its_forms(older, files, tmp_path):
    module, frames = older(), media.frame_list(tmp_path, 5)
    media.spoil(frames)
    named = {"image": str(files[0]), "resized_height": 900, "resized_width": 900}
    conversation = chat({"video": frames, "fps": 1.0}, named)
    (image,), (video,), keywords = module.process_vision_info(conversation, True)
    assert [frame.size for frame in video] == [(84, 56)] * 6 and keywords == {"fps": [1.0]}
    assert image.size == module.smart_resize(900, 900) == (448, 448)
    assert module.fetch_image({"image": str(files[0])}, 32).size == (320, 256)
    newer = module.process_vision_info(conversation, image_patch_size=16, return_video_kwargs=True)
    assert newer[1][0].ndim == 4 and newer[2]["do_sample_frames"] is False


@pytest.mark.parametrize(
    ("generation", "shape"),
    [(Generation.V0_0_6, (12, 3, 280, 392)), (Generation.V0_0_9, (10, 3, 280, 392))],
)
def test_an_older_release_keeps_its_count_of_frames(older, files, generation, shape):
    assert older(generation).fetch_video({"video": str(files[1])}).shape == shape


def test_only_the_oldest_lets_a_part_pass_the_cap(older, tmp_path):
    encode(clip := tmp_path / "wide.mp4", range(4), size=(512, 288))
    part = {"video": str(clip), "max_pixels": 10**6}
    assert older(Generation.V0_0_6).fetch_video(part).shape[2:] == (280, 504)
    assert older(Generation.V0_0_9).fetch_video(part).shape[2:] == (224, 420)


def test_an_older_release_is_patched_and_pickled(older, files, monkeypatch):
    module = older()
    monkeypatch.setitem(sys.modules, "older", module)
    monkeypatch.setattr(module, "FPS_MAX_FRAMES", 4)
    fetch = module.fetch_video
    module.fetch_video = lambda ele, return_video_sample_fps: (len(fetch(ele)), 1.0)
    process = pickle.loads(pickle.dumps(module.process_vision_info))
    assert process(chat({"video": str(files[1])})) == (None, [4])

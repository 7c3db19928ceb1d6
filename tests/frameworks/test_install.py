import importlib.util
import os
import signal
import subprocess
import sys

import pytest

from tests.support.calls import command, python

PROGRAM = """
import importlib.metadata, multiprocessing, sys

def probe():
    from qwen_vl_utils.vision_process import fetch_video
    import qwen_vl_utils.vision_process, qwen_vl_safe
    assert qwen_vl_utils is qwen_vl_safe
    assert qwen_vl_utils.vision_process is qwen_vl_safe.vision_process
    print(fetch_video.__module__, importlib.metadata.version("qwen_vl_utils"), flush=True)

if __name__ == "__main__":
    if sys.argv[1:]:
        import qwen_vl_safe
        qwen_vl_safe.install()
    probe()
    worker = multiprocessing.get_context("spawn").Process(target=probe)
    worker.start()
    worker.join()
    sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "install"])
def test_the_program_and_its_spawned_worker_get_this_package(tmp_path, way):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    done = (
        command("run", "--", sys.executable, script) if way == "run" else python(script, "install")
    )
    assert (done.returncode, done.stdout) == (7, "qwen_vl_safe 0.0.14\n" * 2), done.stderr


def test_signals_reach_the_command():
    arguments = [
        sys.executable,
        "-m",
        "qwen_vl_safe",
        "run",
        "--",
        "sh",
        "-c",
        "echo $$; exec sleep 60",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_the_callers_path_is_kept():
    done = command("run", "sh", "-c", "echo $PYTHONPATH", env={**os.environ, "PYTHONPATH": "/mine"})
    assert done.stdout.strip().endswith("_shim:/mine")


@pytest.mark.parametrize(
    ("flags", "inherited", "passed_on"),
    [
        ([], "0", ""),
        (["--skip"], "", "1"),
        (["--skip-always"], "", "always"),
        (["--skip-always", "--max-failure-rate", "0.5"], "1", "always"),
        (["--skip"], "always", "always"),
        ([], "always", "always"),
    ],
)
def test_the_stronger_way_of_skipping_is_passed_on(flags, inherited, passed_on):
    environment = {**os.environ, "QWEN_VL_SAFE_SKIP": inherited}
    done = command("run", *flags, "--", "sh", "-c", "echo $QWEN_VL_SAFE_SKIP", env=environment)
    assert done.stdout == f"{passed_on}\n", done.stderr


def test_a_later_install_does_not_weaken_skipping():
    program = (
        "import os, qwen_vl_safe as safe\n"
        "safe.install(hosts='lerobot', skip='always')\n"
        "safe.install(hosts='lerobot', skip=True)\n"
        "print(os.environ['QWEN_VL_SAFE_SKIP'])\n"
        "safe.install(skip='never')"
    )
    done = python("-c", program)
    assert done.stdout == "always\n" and "RequestError: skip must be" in done.stderr


def test_wrong_usage():
    assert command("run").returncode == 2
    assert command("run", "--", "no-such-program").returncode == 127


OMNI_PROGRAM = """
import sys
if "without soxr" in sys.argv:
    sys.modules["soxr"] = None
import qwen_omni_utils, qwen_vl_safe
from qwen_omni_utils import process_mm_info, vision_process
from qwen_omni_utils.v2_5 import audio_process

assert vision_process is qwen_vl_safe.vision_process
audio_process.SAMPLE_RATE, vision_process.FPS = 8000, 1
parts = [{"type": "audio", "audio": sys.argv[1]}, {"type": "video", "video": sys.argv[2]}]
(sound,), _, (video,) = process_mm_info([{"role": "user", "content": parts}], False)
print(qwen_omni_utils.process_audio_info.__module__, len(sound), len(video))
"""


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["with soxr", "without soxr"])
def test_qwen_omni_utils_is_redirected_with_its_patch_points(tmp_path, sounds, extra):
    if extra == "without soxr" and importlib.util.find_spec("qwen_omni_utils") is None:
        pytest.skip("needs qwen_omni_utils")
    # Upstream's own librosa needs soxr too.
    (tmp_path / "librosa.py").write_text("def load(*_, **__): return [[0] * 5]")
    done = command(
        *("run", "--", sys.executable, "-c", OMNI_PROGRAM, sounds("mono.wav"), sounds("aac.mp4")),
        extra,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
    )
    own = "qwen_vl_safe 64000" if extra == "with soxr" else "qwen_omni_utils.v2_5.audio_process 5"
    assert done.stdout == f"{own} 8\n", done.stderr


AS_ON_WINDOWS = """
import os, signal, subprocess, sys
from qwen_vl_safe._cli import main, run

class SlowToReturn(subprocess.Popen):
    # On a busy machine, the command may get far before its parent runs again.
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.wait()

subprocess.Popen = SlowToReturn
run._CAN_REPLACE_PROCESS = False
del os.execvpe
# A suite that runs as a background job inherits an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("program", "script", "code"),
    [
        pytest.param("sh", "exit 7", 7, id="plain"),
        pytest.param("sh", "kill -INT $PPID; exit 7", 7, id="ctrl-c-to-the-parent"),
        pytest.param("sh", "trap 'exit 8' INT; kill -INT $PPID $$; exit 7", 8, id="ctrl-c-to-both"),
        pytest.param("no-such-program", "exit 7", 127, id="not-found"),
    ],
)
def test_the_exit_code_is_kept_where_a_process_cannot_be_replaced(program, script, code):
    done = python("-c", AS_ON_WINDOWS, "run", "--", program, "-c", script)
    assert done.returncode == code, done.stderr

"""Each adapter's CPU time on good files, beside its host's own loader.

    python -m benchmarks.hosts [HOST...]

It uses the environments that `make hosts` leaves in $HOST_ENVS, and the package installed there.
Each side is a fork of one process that has imported the host, and the two take turns on each load.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

IMAGES = {"0.3 MP JPEG": "small.jpg", "2 MP JPEG": "photo.jpg", "0.9 MP PNG": "picture.png"}
CLIP = "720p H.264, 6 s"
ROBOT_FOLDER, ROBOT_FRAMES, ROBOT_FPS = Path("build/bench-media/repeated"), 60_000, 30
ROUNDS, LEAST_CPU_S = 15, 0.1


def make_media(folder):
    from benchmarks.repeated_media import robot_video
    from qwen_vl_safe._cli.bench import synthetic
    from qwen_vl_safe._request.geometry import Size

    synthetic.texture(Size(480, 640)).save(folder / "small.jpg", quality=90)
    synthetic.texture(Size(1200, 1600)).save(folder / "photo.jpg", quality=90)
    synthetic.texture(Size(720, 1280)).save(folder / "picture.png")
    frames = synthetic.footage(Size(720, 1280), 150)
    synthetic.encode(folder / "clip.mp4", frames, settings={"preset": "veryfast"})
    ROBOT_FOLDER.mkdir(parents=True, exist_ok=True)
    (folder / "robot.mp4").symlink_to(robot_video(ROBOT_FOLDER, ROBOT_FRAMES).absolute())


def each_image(load):
    return {title: partial(load, name) for title, name in IMAGES.items()}


def transformers_loads():
    import datasets
    import transformers

    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    videos = transformers.Qwen3VLVideoProcessor()
    return {
        **each_image(images.fetch_images),
        "0.3 MP JPEG in a datasets column": partial(
            datasets.Image().decode_example, {"path": "small.jpg", "bytes": None}
        ),
        "2 MP JPEG to pixel_values": lambda: images("photo.jpg", return_tensors="pt"),
        CLIP: lambda: videos.fetch_videos("clip.mp4", videos.sample_frames),
        f"{CLIP} to pixel_values": lambda: videos("clip.mp4", return_tensors="pt"),
    }


def llamafactory_loads():
    from llamafactory.data.mm_plugin import get_mm_plugin

    plugin = get_mm_plugin("qwen3_vl", image_token="<|image_pad|>", video_token="<|video_pad|>")
    rate = {"video_fps": 2.0, "video_maxlen": 128}

    def image(name):
        sizes = {"image_max_pixels": 768 * 768, "image_min_pixels": 32 * 32}
        plugin._regularize_images([name], **sizes)["images"][0].load()

    def video():
        plugin._get_qwen_video_stream_metadata("clip.mp4", **rate)
        plugin._regularize_videos(
            ["clip.mp4"], image_max_pixels=256**2, image_min_pixels=256, **rate
        )

    return {**each_image(image), CLIP: video}


def swift_loads():
    from swift.model.models.qwen import patch_qwen_vl_utils
    from swift.template import vision_utils

    def fetch(kind, source):
        from qwen_vl_utils import vision_process

        patch_qwen_vl_utils(vision_process)
        getattr(vision_process, f"fetch_{kind}")({kind: source}, image_patch_size=16)

    return {
        **each_image(lambda name: fetch("image", vision_utils.load_image(name))),
        CLIP: partial(fetch, "video", "clip.mp4"),
    }


def unsloth_loads():
    from unsloth_zoo import vision_utils

    return {
        **each_image(lambda name: vision_utils.fetch_image({"image": name})),
        CLIP: lambda: vision_utils.fetch_video({"video": "clip.mp4"}),
    }


def lerobot_loads():
    from lerobot.datasets import video_utils

    chance = random.Random(0)

    def frame(backend):
        time_s = chance.randrange(ROBOT_FRAMES) / ROBOT_FPS
        video_utils.decode_video_frames("robot.mp4", [time_s], 1e-4, backend)

    title = f"1 of {ROBOT_FRAMES:,} frames of 480p AV1"
    return {f"{title}, {name}": partial(frame, name) for name in ("torchcodec", "pyav")}


# The environment, and what to measure there.
HOSTS = {
    "transformers": ("trl", transformers_loads),
    "llamafactory": ("llamafactory", llamafactory_loads),
    "swift": ("swift", swift_loads),
    "unsloth": ("swift", unsloth_loads),
    "lerobot": ("lerobot", lerobot_loads),
}


def time_loads(loads, adapted, parent):
    if adapted:
        import qwen_vl_safe

        os.environ["QWEN_VL_SAFE_LEDGER"] = "ledger"
        qwen_vl_safe.install(hosts="all")
    for title in iter(parent.recv, None):  # until the parent ends
        calls, start = 0, time.process_time()
        while (spent := time.process_time() - start) < LEAST_CPU_S:
            loads[title]()
            calls += 1
        parent.send(spent / calls * 1000)


def measure(host):
    loads, forking, sides = HOSTS[host][1](), multiprocessing.get_context("fork"), {}
    for adapted in (False, True):
        sides[adapted], theirs = forking.Pipe()
        forking.Process(target=time_loads, args=(loads, adapted, theirs), daemon=True).start()
        theirs.close()

    def time_once(title, adapted):
        sides[adapted].send(title)
        return sides[adapted].recv()

    for title in loads:
        rounds = [[time_once(title, adapted) for adapted in sides] for _ in range(1 + ROUNDS)][1:]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        ratios = [adapted / own for own, adapted in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {host} | {title} | {theirs:.1f} | {ours:.1f} | {ratio} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("hosts", nargs="*", metavar="HOST", help=f"of {', '.join(HOSTS)}")
    parser.add_argument("--here", choices=HOSTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return measure(arguments.here)
    environments = Path(os.environ.get("HOST_ENVS", ".venv-hosts")).absolute()
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_ZOO_DISABLE_GPU_INIT="1", SVT_LOG="1")
    print("| Host | Load | Its own, ms | Adapted, ms | Ratio (range) |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        make_media(Path(folder))
        for host in arguments.hosts or HOSTS:
            python = environments / HOSTS[host][0] / "bin" / "python"
            overlay = {"PYTHONPATH": str(environments / host)} if host == "unsloth" else {}
            done = subprocess.run(
                [python, Path(__file__).resolve(), "--here", host],
                cwd=folder,
                env={**os.environ, **overlay},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                sys.exit(done.stderr)
            rows = [line for line in done.stdout.splitlines() if line.startswith(f"| {host} |")]
            print(*rows, sep="\n", flush=True)
    return None


if __name__ == "__main__":
    main()

"""Serves both LeRobot 0.4, which has no depth videos, and the current release."""

import inspect
import shutil

import lerobot.datasets.video_utils
import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from tests.frameworks import media
from tests.frameworks.real.recipes import recipe, shell

HAS_DEPTH = (
    "is_depth" in inspect.signature(lerobot.datasets.video_utils.decode_video_frames).parameters
)
# 0.4 reaches PyAV through a reader that today's torchvision lacks.
BACKENDS = ["torchcodec", "pyav"] if HAS_DEPTH else ["torchcodec"]
CAMERAS = [f"observation.images.{name}" for name in ("front", "wrist")]
DEPTH = "observation.images.depth"
FPS, EPISODES, LENGTH, SIZE = 10, 2, 8, (96, 64)

READ = """
import os, torch
from lerobot.datasets.video_utils import FrameTimestampError
from qwen_vl_safe import MediaError

def samples(backend):
    plain = LeRobotDataset("me/robot", root="robot", video_backend=backend)
    for index in range(len(plain)):
        try:
            yield plain[index]
        except FrameTimestampError as error:
            assert isinstance(error, MediaError) and "damaged" in str(error)
            yield None

result = {backend: list(samples(backend)) for backend in os.environ["BACKENDS"].split()}
result["skipping"] = list(torch.utils.data.DataLoader(dataset, num_workers=1))
try:
    list(torch.utils.data.DataLoader(LeRobotDataset("me/robot", root="robot"), num_workers=1))
except FrameTimestampError as error:
    result["error"] = str(error)
os.environ["QWEN_VL_SAFE_ON_UNREADABLE"] = "placeholder"
result["placeholders"] = list(samples(None))
torch.save(result, "result.pt")
"""

HELD_TO_A_LIST = """
import os, pathlib, pytest, qwen_vl_safe
qwen_vl_safe.install(hosts="all")
from lerobot.datasets import video_utils

for path in pathlib.Path(os.environ["ROOT"]).rglob("*.mp4"):
    if "depth" in str(path):
        reads = [lambda: video_utils.decode_video_frames(path, [0.0], 1e-4, "pyav", is_depth=True)]
    else:
        reads = [
            lambda: video_utils.decode_video_frames(path, [0.0], 1e-4, "torchcodec"),
            lambda: video_utils.decode_video_frames_torchcodec(path, [0.0], 1e-4),
        ]
    for read in reads:
        os.environ["QWEN_VL_SAFE_ALLOWED_FOLDERS"] = os.environ["ROOT"]
        assert len(read()) == 1
        os.environ["QWEN_VL_SAFE_ALLOWED_FOLDERS"] = os.getcwd()
        with pytest.raises(qwen_vl_safe.LimitError):
            read()
        pathlib.Path("checked").touch()
"""

KEEPS_THREADS = """
import os, threading, torch, qwen_vl_safe
qwen_vl_safe.install(hosts="all")
from lerobot.datasets.lerobot_dataset import LeRobotDataset

dataset = LeRobotDataset("me/robot", root=os.environ["ROOT"])
started, start = [], threading.Thread.start
threading.Thread.start = lambda thread: (started.append(thread), start(thread))
here = [dataset[index] for index in range(len(dataset))]
assert len(started) <= len(dataset.meta.video_keys)
forked = torch.utils.data.DataLoader(dataset, None, num_workers=1, timeout=60)
for ours, theirs in zip(here, forked, strict=True):
    assert all(ours[key].equal(theirs[key]) for key in dataset.meta.video_keys)
open("checked", "w").close()
"""

KEEPS_PATHS = """
import os, pickle, pytest, qwen_vl_safe
from lerobot.datasets.lerobot_dataset import LeRobotDatasetMetadata

own = LeRobotDatasetMetadata.get_video_file_path
qwen_vl_safe.install(hosts="all")
meta = LeRobotDatasetMetadata("me/robot", root=os.environ["ROOT"])
asked = [(episode, key) for episode in range(meta.total_episodes) for key in meta.video_keys] * 2
first = [own(meta, *each) for each in asked]
assert [meta.get_video_file_path(*each) for each in asked] == first
column = f"videos/{meta.video_keys[0]}/file_index"
meta.episodes = meta.episodes.map(lambda row, n: {column: n + 7}, True, keep_in_memory=True)
for moved in (meta, pickle.loads(pickle.dumps(meta))):
    paths = [moved.get_video_file_path(*each) for each in asked]
    assert first != paths == [own(meta, *each) for each in asked]
with pytest.raises(IndexError):
    meta.get_video_file_path(meta.total_episodes, meta.video_keys[0])
open("checked", "w").close()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded") / "robot"
    video = {"dtype": "video", "names": ["height", "width", "channels"]}
    features = {camera: {**video, "shape": (*SIZE[::-1], 3)} for camera in CAMERAS}
    features["action"] = {"dtype": "float32", "shape": (2,), "names": None}
    if HAS_DEPTH:
        features[DEPTH] = {**video, "shape": (*SIZE[::-1], 1), "info": {"is_depth_map": True}}
    dataset = LeRobotDataset.create("me/robot", FPS, features, root=root)
    for number in range(EPISODES * LENGTH):
        frame = {c: np.asarray(media.picture(number + 99 * n, SIZE)) for n, c in enumerate(CAMERAS)}
        if HAS_DEPTH:
            frame[DEPTH] = frame[CAMERAS[0]][..., :1].astype(np.uint16) * 8 + 500
        dataset.add_frame({**frame, "action": np.full(2, number, np.float32), "task": "Look."})
        if number % LENGTH == LENGTH - 1:
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def test_a_dataset_with_a_cut_video_is_read_through(recorded, tmp_path):
    shutil.copytree(recorded, tmp_path / "robot")
    (planted,) = (tmp_path / "robot" / "videos" / CAMERAS[1]).rglob("*.mp4")
    media.cut(planted, 0.8)
    (tmp_path / "train.py").write_text(recipe("LeRobot", "python") + READ)
    shell(recipe("LeRobot"), tmp_path, BACKENDS=" ".join(BACKENDS))
    result = torch.load(tmp_path / "result.pt")

    for backend in BACKENDS:
        bare = LeRobotDataset("me/robot", root=recorded, video_backend=backend)
        kept = [sample for sample in result[backend] if sample is not None]
        assert LENGTH < len(kept) < len(bare)
        for ours in kept:
            theirs = bare[int(ours["index"])]
            for key in bare.meta.video_keys:
                assert ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key])
    assert len(result["skipping"]) == len(result["placeholders"]) == EPISODES * LENGTH
    assert result["placeholders"][-1][CAMERAS[1]].unique().tolist() == pytest.approx([128 / 255])
    assert CAMERAS[1] in result["error"]
    lines = media.ledger_lines(tmp_path / "ledger", "repair", "refusal", "skip")
    assert {tmp_path / line["source"] for line in lines} == {planted}
    assert {line["event"] for line in lines} == {"repair", "refusal", "skip"}


def test_each_of_its_readers_is_held_to_the_allowed_folders(recorded, tmp_path):
    (tmp_path / "read.py").write_text(HELD_TO_A_LIST)
    shell("python read.py", tmp_path, ROOT=str(recorded))
    assert (tmp_path / "checked").exists()


def test_the_cameras_threads_serve_every_sample_and_survive_a_fork(recorded, tmp_path):
    (tmp_path / "read.py").write_text(KEEPS_THREADS)
    shell("python read.py", tmp_path, ROOT=str(recorded))
    assert (tmp_path / "checked").exists()


def test_a_videos_path_follows_the_table_of_episodes(recorded, tmp_path):
    (tmp_path / "read.py").write_text(KEEPS_PATHS)
    shell("python read.py", tmp_path, ROOT=str(recorded))
    assert (tmp_path / "checked").exists()

import json
import shutil

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import qwen_vl_safe as safe
from tests.frameworks import media

CAMERA, FPS, EPISODES, LENGTH = "observation.images.front", 10, 4, 6


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded") / "robot"
    camera = {"dtype": "video", "names": ["height", "width", "channels"], "shape": (64, 96, 3)}
    dataset = LeRobotDataset.create("me/robot", FPS, {CAMERA: camera}, root=root)
    for number in range(EPISODES * LENGTH):
        dataset.add_frame({CAMERA: np.asarray(media.picture(number, (96, 64))), "task": "Look."})
        if number % LENGTH == LENGTH - 1:
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def only(root, pattern):
    (path,) = root.glob(pattern)
    return path


def write_video(root, frames):
    with av.open(str(only(root, "videos/*/*/*.mp4")), "w") as out:
        stream = out.add_stream("h264", FPS, {"g": "2", "bf": "0"})
        stream.width, stream.height = 96, 64
        for number in frames:
            frame = av.VideoFrame.from_image(media.picture(number, (96, 64)))
            frame.pts = number
            out.mux(stream.encode(frame))
        out.mux(stream.encode())


def add_to_cell(path, name, row, amount):
    table = pyarrow.parquet.read_table(path)
    values = table[name].to_pylist()
    values[row] += amount
    column = pyarrow.array(values, table[name].type)
    pyarrow.parquet.write_table(
        table.set_column(table.column_names.index(name), name, column), path
    )


def shift_start(root, row, seconds):
    episodes = only(root, "meta/episodes/*/*.parquet")
    add_to_cell(episodes, f"videos/{CAMERA}/from_timestamp", row, seconds)


ALL = range(EPISODES * LENGTH)
FAULTS = {
    "none": lambda root: None,
    "a short video": lambda root: write_video(root, ALL[:-2]),
    "a missing frame": lambda root: write_video(root, [n for n in ALL if n != 8]),
    "a late first frame": lambda root: write_video(root, [n + 2 for n in ALL]),
    "a start 10 ms off": lambda root: shift_start(root, 1, 0.01),
    "a start within the tolerance": lambda root: shift_start(root, 1, 0.00005),
    "a start past the end": lambda root: shift_start(root, 3, 0.1),
    "a row's time off": lambda root: add_to_cell(only(root, "data/*/*"), "timestamp", 14, 0.02),
    "a cut data file": lambda root: media.cut(only(root, "data/*/*")),
    "no data file": lambda root: only(root, "data/*/*").unlink(),
    "no video": lambda root: only(root, "videos/*/*/*.mp4").unlink(),
}


def failing_episodes(root):
    try:
        dataset = LeRobotDataset("me/robot", root=root)
    except Exception:
        return set(range(EPISODES))
    failing = set()
    for index in ALL:
        try:
            dataset[index]
        except Exception:
            failing.add(index // LENGTH)
    return failing


def test_verdicts(recorded, tmp_path):
    roots = {name: tmp_path / f"robot{number}" for number, name in enumerate(FAULTS)}
    for name, root in roots.items():
        FAULTS[name](shutil.copytree(recorded, root))
    list(
        safe.check_dataset(
            list(roots.values()), host="lerobot", workers=1, write_clean=tmp_path / "lists"
        )
    )
    ours = {
        name: set(range(EPISODES))
        - set(json.loads((tmp_path / "lists" / f"{root.name}.jsonl").read_text())["episodes"])
        for name, root in roots.items()
    }
    assert ours == {name: failing_episodes(root) for name, root in roots.items()}
    assert not ours["none"] and ours["a start 10 ms off"] == {1}

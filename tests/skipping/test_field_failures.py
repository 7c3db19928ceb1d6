"""Three failures that ended real runs: each on the naive path, then on ours."""

import base64
from functools import partial

import av
import pytest
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import qwen_vl_safe as safe
from tests.support.calls import chat, command


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def test_lists_of_base64_jpegs(upstream, jpeg, tmp_path):
    def record(name, frames):
        urls = ["data:image/jpeg;base64," + base64.b64encode(frame).decode() for frame in frames]
        return {
            "id": name,
            "messages": chat({"type": "video", "video": urls, "max_pixels": 307_200}),
        }

    records = [
        record("good", [jpeg()] * 2),
        record("empty", []),
        record("cut", [jpeg(), jpeg(1)[:-17]]),
    ]
    with pytest.raises(ValueError, match="max_workers must be greater than 0"):
        upstream.process_vision_info(records[1]["messages"])
    with pytest.raises(OSError, match="image file is truncated"):
        upstream.process_vision_info(records[2]["messages"])

    stream = partial(
        safe.safe_map,
        lambda r: safe.process_vision_info(r["messages"])[1][0],
        records,
        ledger=tmp_path,
    )
    assert len(list(DataLoader(Stream(stream), None, num_workers=1))) == 3
    report = command("report", tmp_path).stdout
    assert "record 1 (id empty)" in report and "record 2 (id cut)" in report


class Episodes:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def test_a_missing_camera_file(videos, tmp_path):
    missing = "videos/observation.images.wrist/chunk-000/file-000.mp4"
    paths = [videos("plain.mp4"), str(tmp_path / missing)]
    with pytest.raises(RuntimeError, match="FileNotFoundError in DataLoader worker"):
        list(DataLoader(Episodes(paths, lambda path: av.open(path).duration), num_workers=1))
    ours = Episodes(paths, lambda path: safe.fetch_frames(path, [0.04], 1e-4).data)
    assert len(list(DataLoader(safe.SafeDataset(ours, ledger=tmp_path), num_workers=1))) == 2
    assert missing in command("report", tmp_path).stdout


def test_a_dataset_that_asserts(images, tmp_path):
    def read_image(path):
        try:
            return Image.open(path).convert("RGB"), None
        except OSError as error:
            return None, error

    def sample(path):
        picture, error = read_image(path)
        if picture is None:
            raise AssertionError(error)
        return picture.size

    dataset = Episodes([images("baseline.jpg"), images("html_error.jpg")], sample)
    with pytest.raises(AssertionError):
        list(dataset)
    assert (
        list(safe.SafeDataset(dataset, catch=(AssertionError,), ledger=tmp_path))
        == [(320, 240)] * 2
    )
    assert "record 1: cannot identify image file" in command("report", tmp_path).stdout

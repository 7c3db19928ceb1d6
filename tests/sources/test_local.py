"""The forms of a source, how each is shown, and the folder allow-list."""

import base64
import io
import shutil
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from tests.support.calls import image, video


def byte_forms(path):
    data = Path(path).read_bytes()
    (read_to_the_end := io.BytesIO(data)).seek(0, 2)
    text = base64.b64encode(data).decode()
    return [
        *(Path(path), data, bytearray(data), memoryview(data), read_to_the_end, text),
        *(
            {"bytes": data, "path": "gone"},
            {"bytes": None, "path": path},
            f"data:a/b;base64,{text}",
        ),
        *(base64.urlsafe_b64encode(data).decode().rstrip("="), base64.encodebytes(data).decode()),
    ]


def test_image_forms(images):
    path = images("plain.png")
    pixels = np.array(Image.open(path))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for source in [*byte_forms(path), pixels, tensor, tensor / 255, pixels.astype(int)]:
        assert image(source)[0].tobytes() == image(path)[0].tobytes()


def test_video_forms(videos):
    path = videos("frames_3.mp4")
    with open(path, "rb") as file:
        for source in [*byte_forms(path), file, file]:
            assert torch.equal(video(source).frames, video(path).frames)


def test_hugging_face_values(videos, images):
    datasets = pytest.importorskip("datasets")
    from tests.support.libraries import torchcodec_works

    table = datasets.Dataset.from_dict(
        {"image": [images("plain.png")], "video": [videos("frames_3.mp4")]}
    )
    for decode in {False, torchcodec_works()}:
        row = table.cast_column("image", datasets.Image(decode=decode)).cast_column(
            "video", datasets.Video(decode=decode)
        )[0]
        assert image(row["image"])[0].tobytes() == image(images("plain.png"))[0].tobytes()
        assert torch.equal(video(row["video"]).frames, video(videos("frames_3.mp4")).frames)


def test_escapes_and_colons(videos, monkeypatch):
    monkeypatch.chdir(videos.folder)
    for source in (
        Path(videos("cam1:12:30.mp4")).name,
        "file://" + videos("100%25 real%d.mp4"),
        "file://" + quote(videos("视频 テスト.mp4")),
    ):
        assert video(source, nframes=2).indices == [0, 149]


def test_a_payload_is_never_shown():
    payload = base64.b64encode(b"\xff\xd8\xff" + bytes(range(200)) * 50).decode()
    for source in (payload, f"data:image/jpeg;base64,{payload}"):
        with pytest.raises(safe.DecodeError, match="<base64") as raised:
            image(source)
        assert payload[8:40] not in str(raised.value)


def test_folder_allow_list_follows_links(images, tmp_path):
    (inside := tmp_path / "data").mkdir()
    (sibling := tmp_path / "data2").mkdir()
    for folder in (inside, sibling):
        shutil.copy(images("plain.png"), folder / "a.png")
    (inside / "link.png").symlink_to(sibling / "a.png")
    options = {"allowed_folders": [inside]}
    assert image(inside / "a.png", options)[0].size == (308, 252)
    for source in (
        inside / "link.png",
        sibling / "a.png",
        f"file://{inside}/../data2/a.png",
        sibling / "absent",
    ):
        with pytest.raises(safe.LimitError, match="allowed_folders"):
            image(source, options)
    with pytest.raises(safe.LimitError, match="frame 1"):
        video([inside / "a.png", sibling / "a.png"], options)

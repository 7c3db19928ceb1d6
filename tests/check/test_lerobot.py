import json
import shutil

import pytest

import qwen_vl_safe as safe
from tests.support.calls import command

pytestmark = pytest.mark.usefixtures("shared_worker")

CAMERAS = ("observation.images.top", "observation.images.wrist")


def write_info(root, version, video_path, **others):
    features = {"action": {"dtype": "float32"}, **{key: {"dtype": "video"} for key in CAMERAS}}
    info = {
        "codebase_version": version,
        "fps": 25,
        "chunks_size": 2,
        "features": features,
        "video_path": video_path,
        **others,
    }
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))


def put(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, path)


def found(path, **keywords):
    return [(each.kind, each.episodes) for each in safe.check_dataset(path, workers=1, **keywords)]


def test_v2(tmp_path, videos):
    pattern = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    write_info(tmp_path, "v2.1", pattern)
    (tmp_path / "meta/episodes.jsonl").write_text(
        "".join(json.dumps({"episode_index": n, "length": 150 + (n == 3)}) + "\n" for n in range(4))
    )
    for number in range(4):
        for key in CAMERAS[: 1 if number == 2 else 2]:
            put(
                videos("plain.mp4"),
                tmp_path
                / pattern.format(episode_chunk=number // 2, video_key=key, episode_index=number),
            )
    assert found(tmp_path, write_clean=tmp_path / "usable.json", html=tmp_path / "p.html") == [
        ("MediaNotFoundError", (2,)),
        *[("episode_ends_early", (3,))] * 2,
    ]
    assert "episode 3: the video lasts" in (tmp_path / "p.html").read_text("utf-8")
    assert json.loads((tmp_path / "usable.json").read_text())["episodes"] == [0, 1]
    assert found(tmp_path / "usable.json") == []


def test_v3(tmp_path, videos):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write_info(
        tmp_path, "v3.0", "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    )

    def row(number):
        values = {
            "chunk_index": 0,
            "file_index": number // 3,
            "from_timestamp": number % 3 * 2.0,
            "to_timestamp": number % 3 * 2 + 2.0,
        }
        return {
            "episode_index": number,
            **{f"videos/{key}/{name}": value for key in CAMERAS for name, value in values.items()},
        }

    (tmp_path / "meta/episodes/chunk-000").mkdir(parents=True)
    parquet.write_table(
        arrow.Table.from_pylist([row(n) for n in range(9)]),
        tmp_path / "meta/episodes/chunk-000/file-000.parquet",
    )
    top, wrist = (tmp_path / "videos" / key / "chunk-000" for key in CAMERAS)
    for number, name in enumerate(("plain.mp4", "cut90_faststart.mp4", "zeroed_faststart.mp4")):
        put(videos(name), top / f"file-{number:03d}.mp4")
        put(videos("plain.mp4"), wrist / f"file-{number:03d}.mp4")
    (wrist / "file-000.mp4").unlink()
    assert found(tmp_path, write_clean=tmp_path / "usable.json") == [
        ("MediaNotFoundError", (0, 1, 2)), ("episode_ends_early", (5,)), ("episode_damaged", (7,)),
    ]  # fmt: skip
    assert found(tmp_path / "usable.json") == []
    done = command("check", tmp_path, "--quick", "--workers", 1)
    assert (
        done.returncode == 1
        and f"episodes 0, 1, 2: {wrist}/file-000.mp4: no such file" in done.stdout
    )


def test_times_and_data_files(tmp_path, videos):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write_info(tmp_path, "v3.0", "{video_key}.mp4", data_path="data-{file_index}.parquet")
    rows = [
        {
            "episode_index": number,
            "length": 25,
            "data/chunk_index": 0,
            "data/file_index": number // 3,
        }
        | {
            f"videos/{key}/{name}": value
            for key in CAMERAS
            for name, value in {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": start,
                "to_timestamp": start + 0.5,
            }.items()
        }
        for number, start in enumerate((0, 1.01, 2, 5.2))
    ]
    (tmp_path / "meta/episodes/chunk-000").mkdir(parents=True)
    parquet.write_table(
        arrow.Table.from_pylist(rows), tmp_path / "meta/episodes/chunk-000/0.parquet"
    )
    data = arrow.table({"episode_index": [0, 1], "timestamp": [0.0, 0.04]})
    parquet.write_table(data, whole := tmp_path / "data-0.parquet")
    (tmp_path / "data-1.parquet").write_bytes(whole.read_bytes()[:-20])
    for key in CAMERAS:
        put(videos("plain.mp4"), tmp_path / f"{key}.mp4")
    assert found(tmp_path, host="lerobot") == [
        *[("episode_ends_early", (3,)), ("episode_off_time", (1,))] * 2,
        ("episode_without_rows", (2,)),
        ("DecodeError", (3,)),
    ]


def test_unknown_version(tmp_path):
    write_info(tmp_path, "v9.0", "")
    with pytest.raises(safe.RequestError, match="v2 or v3.*found v9.0"):
        safe.check_dataset(tmp_path)

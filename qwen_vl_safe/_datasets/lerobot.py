"""LeRobot v2 and v3 folders. A record is one video or data file, with its episodes."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from qwen_vl_safe._datasets.findings import CleanSelection, Finding
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.parquet import ParquetFile
from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._datasets.tasks import DataFileTask, Episode, EpisodesTask, Workload
from qwen_vl_safe.errors import RequestError

INFO = Path("meta", "info.json")
SELECTION_KEY = "lerobot_root"  # marks the list of usable episodes that --write-clean writes


class LeRobotFolder:
    def __init__(self, folder: Path, only: list[int] | None = None) -> None:
        self._folder, self._only = folder, None if only is None else set(only)
        self._files: dict[str, list[Episode]] = {}
        self._data_files: dict[str, list[Episode]] = {}
        self._malformed: list[Row] = []
        self.flaws: list[Finding] = []
        try:
            self._read(json.loads((folder / INFO).read_bytes()))
        except RequestError:
            raise
        except (
            OSError,
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            ZeroDivisionError,
        ) as error:
            raise RequestError(
                f"{folder} is not a LeRobot v2 or v3 dataset: {type(error).__name__}: {error}"
            ) from error

    def _read(self, info: dict[str, Any]) -> None:
        keys = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
        version = str(info["codebase_version"]).lstrip("v").partition(".")[0]
        if version not in ("2", "3") or not keys:
            raise RequestError(
                f"expected LeRobot v2 or v3 with a feature whose dtype is 'video'; found "
                f"{info['codebase_version']} with {list(info['features'])}"
            )
        self._fps = float(info["fps"])
        if not 0 < self._fps < math.inf:
            raise ValueError(f"fps is {self._fps}")
        locate = _in_own_file if version == "2" else _in_shared_file
        for row in self._episode_rows(version):
            if row.error is not None:
                self._malformed.append(row)
            elif self._only is None or row.value["episode_index"] in self._only:
                for key in keys:
                    fields, episode = locate(info, row.value, key)
                    path = self._folder / info["video_path"].format(video_key=key, **fields)
                    self._files.setdefault(str(path), []).append(episode)
                if data_fields := _data_file(info, row.value, version):
                    path = self._folder / info["data_path"].format(**data_fields)
                    self._data_files.setdefault(str(path), []).append(episode)
        if not self._files and self._only is None:
            raise RequestError(f"{self._folder / 'meta'} lists no episodes")

    def _episode_rows(self, version: str) -> Iterator[Row]:
        if version == "2":
            yield from TextFile(self._folder / "meta" / "episodes.jsonl").rows()
            return
        for path in sorted(self._folder.glob("meta/episodes/*/*.parquet")):
            yield from ParquetFile(path).rows(
                lambda name: name.startswith(("episode_index", "length", "videos/", "data/"))
            )

    def count(self) -> int:
        return len(self._files) + len(self._malformed) + len(self._data_files)

    def state(self) -> list[int]:
        return [len(self._files) + len(self._malformed)]

    def fingerprint(self) -> int:
        return zlib.crc32(ascii((self._fps, self._files, self._data_files)).encode())

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Workload]:
        for number, (path, episodes) in enumerate(self._files.items()):
            if wanted(number):
                yield Workload(number, tasks=(EpisodesTask(path, episodes, self._fps),))
        for number, row in enumerate(self._malformed, len(self._files)):
            if wanted(number):
                yield Workload(number, row.line, faults=(("malformed_record", str(row.error)),))
        first = len(self._files) + len(self._malformed)
        for number, (path, episodes) in enumerate(self._data_files.items(), first):
            if wanted(number):
                yield Workload(number, tasks=(DataFileTask(path, episodes, self._fps),))

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        """Writes the list of good episodes.

        LeRobot finds an episode by its row, so rows cannot be removed from the dataset itself.
        """
        listed = {episode.number for episodes in self._files.values() for episode in episodes}
        usable = {
            SELECTION_KEY: str(self._folder.absolute()),
            "episodes": sorted(listed - selection.bad_episodes),
        }
        out.write((json.dumps(usable) + "\n").encode())


def _in_own_file(
    info: dict[str, Any], row: dict[str, Any], key: str
) -> tuple[dict[str, int], Episode]:
    number = row["episode_index"]
    fields = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
    return fields, Episode(number, 0.0, int(row["length"]))


def _in_shared_file(
    info: dict[str, Any], row: dict[str, Any], key: str
) -> tuple[dict[str, int], Episode]:
    fields = {name: int(row[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")}
    start, end = (float(row[f"videos/{key}/{name}_timestamp"]) for name in ("from", "to"))
    length = round((end - start) * info["fps"]) if row.get("length") is None else row["length"]
    return fields, Episode(row["episode_index"], start, int(length))


def _data_file(info: dict[str, Any], row: dict[str, Any], version: str) -> dict[str, int] | None:
    if not info.get("data_path"):
        return None
    if version == "2":
        return _in_own_file(info, row, "")[0]
    return {name: int(row[f"data/{name}"]) for name in ("chunk_index", "file_index")}

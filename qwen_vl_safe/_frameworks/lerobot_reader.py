"""Spares LeRobot's reader the work that it repeats for each camera of each sample.

It starts a thread, and reads the episode's row again to name the video. Neither changes a result,
so a version that does them in another way is left alone.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._runtime.kept_threads import KeptThreads

_MOST_PATHS = 20_000  # of one dataset, at about 0.7 kB each
# By the table of episodes, which LeRobot replaces and never edits.
_paths: WeakKeyDictionary[object, dict[object, Path]] = WeakKeyDictionary()


def _spare_repeated_work(reader: ModuleType) -> None:
    names = vars(reader)
    if names.get("ThreadPoolExecutor") is ThreadPoolExecutor:
        names["ThreadPoolExecutor"] = KeptThreads
    metadata: Any = names.get("LeRobotDatasetMetadata")
    if hasattr(metadata, "get_video_file_path") and hasattr(metadata, "video_path"):
        metadata.get_video_file_path = _remembering(metadata.get_video_file_path)


def _remembering(find_path: Callable[..., Path]) -> Callable[..., Path]:
    table_type = importlib.import_module("datasets").Dataset

    @functools.wraps(find_path)
    def remembered(meta: Any, *arguments: object, **keywords: object) -> Path:
        episodes = getattr(meta, "episodes", None)
        is_plain = not keywords and all(type(each) in (int, str) for each in arguments)
        if not (is_plain and isinstance(episodes, table_type)):
            return find_path(meta, *arguments, **keywords)
        known, key = _paths.setdefault(episodes, {}), (meta.video_path, *arguments)
        if key in known:
            return known[key]
        path = find_path(meta, *arguments)
        if len(known) < _MOST_PATHS:
            known[key] = path
        return path

    return remembered


HOOKS = (
    Hook(
        "lerobot.datasets.dataset_reader",
        "DatasetReader.__init__",  # which runs as it is: the hook only waits for the module
        (),
        Call.__call__,
        optional=True,
        prepare=_spare_repeated_work,
    ),
)

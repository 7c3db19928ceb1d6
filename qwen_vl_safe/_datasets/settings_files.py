"""Reads a file of settings: a mix, or a trainer's YAML."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qwen_vl_safe.errors import BackendUnavailableError, RequestError

YAML_SUFFIXES = (".yaml", ".yml")


def read_settings(path: Path, *, each_key_once: bool = False) -> dict[str, Any]:
    """The settings of a YAML or JSON file. Null ones are left out, as not set.

    Both parsers let the last of two equal keys win, which ``each_key_once`` refuses.
    """
    try:
        data = path.read_bytes()
        if path.suffix.lower() in YAML_SUFFIXES:
            settings = _from_yaml(data, each_key_once)
        else:
            settings = json.loads(data, object_pairs_hook=_object if each_key_once else dict)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise RequestError(f"{path} must hold settings, each as `name: value`")
    return {key: value for key, value in settings.items() if value is not None}


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _require_distinct(key for key, _ in pairs)
    return dict(pairs)


def _require_distinct(keys: Iterable[str]) -> None:
    for key, times in Counter(keys).items():
        if times > 1:
            raise ValueError(f"the key {key!r:.60} is given {times} times in one place")


def _from_yaml(data: bytes, each_key_once: bool) -> object:
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise BackendUnavailableError("reading YAML needs PyYAML: pip install pyyaml") from error

    class Loader(yaml.SafeLoader):  # type: ignore[misc, unused-ignore]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            if each_key_once:
                _require_distinct(str(key.value) for key, _ in node.value)
            return node

    try:
        return yaml.load(data, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error

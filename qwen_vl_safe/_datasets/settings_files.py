"""Reads a file of settings: a mix, or a trainer's YAML."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from qwen_vl_safe.errors import BackendUnavailableError, RequestError

YAML_SUFFIXES = (".yaml", ".yml")


def read_settings(path: Path) -> dict[str, Any]:
    """The settings of a YAML or JSON file. Null ones are left out, as not set."""
    try:
        data = path.read_bytes()
        settings = _from_yaml(data) if path.suffix.lower() in YAML_SUFFIXES else json.loads(data)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise RequestError(f"{path} must hold settings, each as `name: value`")
    return {key: value for key, value in settings.items() if value is not None}


def _from_yaml(data: bytes) -> object:
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise BackendUnavailableError("reading YAML needs PyYAML: pip install pyyaml") from error
    try:
        return yaml.safe_load(data)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error

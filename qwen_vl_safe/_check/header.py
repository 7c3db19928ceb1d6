"""What identifies a run of the check, so that only the same run resumes its report."""

from __future__ import annotations

import json
import marshal
import os
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import FunctionType
from typing import Any

from qwen_vl_safe._check.datasets import Dataset
from qwen_vl_safe._check.inputs import Inputs
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._records.reader import Convert
from qwen_vl_safe._records.roots import Folder
from qwen_vl_safe._sources.names import is_remote
from qwen_vl_safe.errors import without_secrets
from qwen_vl_safe.options import BACKEND_NAMES

# No finding depends on these.
_SPEED_ONLY_OPTIONS = ("kernels", "reuse_bytes", "cache_dir", "cache_max_bytes")
# What a report's header holds for an option that is None. Older reports lack the last two.
_UNSET_AS = {"backends": BACKEND_NAMES, "exif_orientation": True}
_OMITTED_IF_UNSET = ("appearance", "sample_by")


def report_header(
    inputs: Inputs,
    datasets: Sequence[Dataset],
    shard: tuple[int, int],
    settings: CheckSettings,
) -> dict[str, Any]:
    """The settings that identify a run.

    An unused one is None, which matches a report that lacks it.
    """
    names = [str(each.path.resolve()) for each in inputs.shards.values()]
    mix = [[_name_of(source.root), source.defaults] for source, _ in inputs.by_source()]
    trainer = settings.trainer
    header = {
        "dataset": names[0] if len(names) == 1 else names,
        "names": list(inputs.shards) if len(names) > 1 else None,
        "state": [each for dataset in datasets for each in dataset.state()],
        "fingerprints": [dataset.fingerprint() for dataset in datasets],
        "root": _name_of(inputs.root),
        "mix": mix if inputs.is_mix else None,
        "convert": inputs.convert and _version_of(inputs.convert),
        "depth": settings.depth,
        "shard": shard,
        "factor": settings.loader.factor,
        "options": {
            name: _UNSET_AS.get(name) if value is None else value
            for name, value in asdict(settings.loader.options).items()
            if name not in _SPEED_ONLY_OPTIONS and not (name in _OMITTED_IF_UNSET and value is None)
        },
        "constants": asdict(settings.loader.rules),
        "host": trainer.name and {"name": trainer.name, "from": str(Path.cwd()), **vars(trainer)},
        "defaults": settings.defaults if any(settings.defaults.values()) else None,
        "processor": settings.processor
        and [settings.processor, _latest_change(Path(settings.processor))],
        "max_tokens": settings.max_tokens,
        "repaired": settings.repaired,
        "use_audio_in_video": settings.hears_videos or None,
    }
    as_read_back: dict[str, Any] = json.loads(json.dumps(header, default=str))
    return as_read_back


def _latest_change(folder: Path) -> int:
    settings = [*folder.glob("*.json"), *folder.glob("*.jinja")]
    return max((file.stat().st_mtime_ns for file in settings), default=0)


def _name_of(root: Folder | None) -> str | None:
    if root is None:
        return None
    return without_secrets(str(root)) if is_remote(str(root)) else str(Path(root).absolute())


def _version_of(convert: Convert) -> object:
    """It changes when the function may have. One that holds values of its own never resumes."""
    convert = getattr(convert, "__wrapped__", convert)
    if not isinstance(convert, FunctionType) or convert.__closure__ or convert.__defaults__:
        return uuid.uuid4().hex
    code = convert.__code__
    changed = os.path.isfile(code.co_filename) and os.stat(code.co_filename).st_mtime_ns
    # Later versions of the format differ with the objects' reference counts.
    return [convert.__qualname__, zlib.crc32(marshal.dumps(code, 2)), changed]

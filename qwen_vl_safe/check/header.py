"""All that a scan's findings depend on. A run resumes only if it is unchanged."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qwen_vl_safe.check.datasets import Dataset
from qwen_vl_safe.check.examination import Examination

_SPEED_ONLY_OPTIONS = ("kernels", "cache_dir", "cache_max_bytes")  # no finding depends on them
# Reports that are older than these options were written with these values.
_OMITTED_AT = {"appearance": "stored", "sample_by": "index"}


def header_of(
    inputs: Mapping[Path, Dataset], root: Path | None, shard: tuple[int, int], exam: Examination
) -> dict[str, Any]:
    """A setting that is not in use is None, which matches a report that lacks it."""
    names = [str(path.resolve()) for path in inputs]
    trainer = exam.trainer
    header = {
        "dataset": names[0] if len(names) == 1 else names,
        "names": list(map(str, inputs)) if len(names) > 1 else None,
        "state": [each for dataset in inputs.values() for each in dataset.state()],
        "root": root and str(root),
        "depth": exam.depth,
        "shard": shard,
        "factor": exam.loader.factor,
        "options": {
            name: value
            for name, value in asdict(exam.loader.options).items()
            if name not in _SPEED_ONLY_OPTIONS and (name, value) not in _OMITTED_AT.items()
        },
        "constants": asdict(exam.loader.rules),
        "host": trainer.name and {"name": trainer.name, "from": str(Path.cwd()), **vars(trainer)},
        "defaults": exam.defaults if any(exam.defaults.values()) else None,
        "processor": exam.processor and [exam.processor, _latest_change(Path(exam.processor))],
        "max_tokens": exam.max_tokens,
        "repaired": exam.repaired,
    }
    as_read_back: dict[str, Any] = json.loads(json.dumps(header, default=str))
    return as_read_back


def _latest_change(folder: Path) -> int:
    settings = [*folder.glob("*.json"), *folder.glob("*.jinja")]
    return max((file.stat().st_mtime_ns for file in settings), default=0)

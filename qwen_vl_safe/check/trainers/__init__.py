"""What each trainer accepts, and how it sizes media. None of them is imported to find out."""

from __future__ import annotations

from qwen_vl_safe.check.trainers.base import LeRobot, Trainer
from qwen_vl_safe.check.trainers.llamafactory import LlamaFactory
from qwen_vl_safe.check.trainers.ovis import Ovis
from qwen_vl_safe.check.trainers.swift import Swift
from qwen_vl_safe.check.trainers.transformers import Transformers
from qwen_vl_safe.check.trainers.verl import Verl
from qwen_vl_safe.errors import RequestError

_TRAINERS = {each.name: each for each in (Swift, LlamaFactory, Verl, Transformers, Ovis, LeRobot)}


def trainer_for(host: str | None) -> Trainer:
    if host is None:
        return Trainer()
    if not isinstance(host, str) or host not in _TRAINERS:
        raise RequestError(f"host must be one of {', '.join(map(str, _TRAINERS))}, not {host!r}")
    return _TRAINERS[host]()

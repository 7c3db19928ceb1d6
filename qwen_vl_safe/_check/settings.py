"""The settings that a check's workers share, and the trainer whose rules they apply."""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from qwen_vl_safe._check.inputs import Given
from qwen_vl_safe._datasets.findings import Depth
from qwen_vl_safe._datasets.settings_files import YAML_SUFFIXES, read_settings
from qwen_vl_safe._datasets.sources import is_mix_file
from qwen_vl_safe._frameworks.known import RULES
from qwen_vl_safe._frameworks.rules import OwnLoader, Trainer
from qwen_vl_safe._inputs.chat import split_template
from qwen_vl_safe._inputs.sizing import GROUPS, Defaults, checked, hearing_as, split_defaults
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._loader.patched import Replacements
from qwen_vl_safe._models.family import Family
from qwen_vl_safe._models.known import likely_family
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._records.record import Json
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._sources.names import is_remote
from qwen_vl_safe.errors import BackendUnavailableError, RequestError, is_machine_fault, summary_of
from qwen_vl_safe.options import Options

PathLike = str | os.PathLike[str]


def trainer_for(name: str | None) -> Trainer:
    if name is None:
        return OwnLoader()
    if not isinstance(name, str) or name not in RULES:
        raise RequestError(f"host must be one of {', '.join(RULES)}, not {name!r}")
    rules: type[Trainer] = pkgutil.resolve_name(RULES[name])
    return rules()


def trainer_and_inputs(
    trainer_name: str | None,
    given: PathLike | Sequence[PathLike] | Json,
    config: PathLike | None = None,
) -> tuple[Trainer, Given, list[Path]]:
    """The trainer, the datasets to check, and the training YAML if there is one.

    A training YAML may be among the paths. If it is the only one, the datasets that it names are
    checked.
    """
    trainer = trainer_for(trainer_name)
    if isinstance(given, Mapping):
        return trainer, given, []
    inputs, configs = list[str](), [] if config is None else [Path(config)]
    for name in [given] if isinstance(given, (str, os.PathLike)) else given:
        if not isinstance(name, (str, os.PathLike)):
            raise RequestError(f"check reads files, and cannot take a {type(name).__name__}")
        path = Path(name).expanduser()
        if path.suffix.lower() in YAML_SUFFIXES and not is_mix_file(path):
            configs.append(path)
        else:
            inputs.append(str(name) if is_remote(str(name)) else str(path))
    if len(configs) > 1:
        raise RequestError(f"name one training YAML, not {len(configs)}")
    if configs:
        trainer.configure(read_settings(configs[0]))
        inputs = inputs or list(map(str, trainer.configured_datasets()))
        if not inputs:
            raise RequestError(f"{configs[0]} names no dataset's file; name that as well")
    return trainer, inputs, configs


@dataclass(frozen=True)
class CheckSettings:
    loader: Loader
    depth: Depth
    trainer: Trainer
    defaults: Defaults
    processor: str | None = None  # its folder
    max_tokens: int | None = None
    repaired: str | None = None  # the folder for intact copies
    hears_videos: bool = False

    @property
    def family(self) -> Family:
        if self.model is not None:
            return self.model.family
        return likely_family(self.loader.factor, self.loader.rules.spatial_merge_size)

    @property
    def model(self) -> Model | None:
        """The processor, loaded on first use, so that only the workers import transformers."""
        return None if self.processor is None else load_model(self.processor)

    @property
    def patch_size(self) -> int:
        return self.loader.factor // self.loader.rules.spatial_merge_size

    def for_showing(self) -> CheckSettings:
        """A copy that loads as training does, into 8 bits, and writes nothing."""
        loader = replace(self.loader, options=replace(self.loader.options, dtype="uint8"))
        return replace(self, loader=loader, depth="load", repaired=None, max_tokens=None)

    def job(self, threads: int) -> Job:
        return replace(self.loader.job(threads), verifies_jpegs=self.depth != "quick")

    def as_trainer_loads(self) -> CheckSettings:
        """A copy whose loader has the processor's and the trainer's limits."""
        rules, factor, options = self.loader.rules, self.loader.factor, self.loader.options
        if (turns := self.trainer.turns_images) is not None:
            options = replace(options, exif_orientation=turns)
            if options.appearance == "displayed":  # the trainer applies no ICC profile
                options = replace(options, appearance=None)
        loader, model = self.loader, self.model
        if model is not None:
            loader, factor = hearing_as(model, loader), model.factor
            if self.trainer.sizing is not None:
                rules = replace(rules, processor=model.rules(self.trainer.sizing == "processor"))
        rules = self.trainer.rules(rules, factor)
        return replace(self, loader=replace(loader, options=options, rules=rules, factor=factor))


@functools.lru_cache(maxsize=1)
def load_model(folder: str) -> Model:
    try:
        from transformers import AutoProcessor
    except ImportError as error:
        raise BackendUnavailableError(
            "counting tokens needs transformers: pip install transformers torchvision"
        ) from error
    loader: Any = AutoProcessor
    try:
        processor = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # it raises most builtin types on a folder that it cannot use
        if is_machine_fault(error):
            raise
        raise RequestError(f"{folder} holds no usable processor ({summary_of(error)})") from error
    model = Model(processor)
    split_template(processor, {}, False)  # refuses a processor without a template
    return model


def settings_for(
    options: Options | None,
    depth: Depth,
    image_patch_size: int,
    trainer: Trainer,
    processor: PathLike | None,
    max_tokens: int | None,
    repaired: PathLike | None,
    part_defaults: Mapping[str, Any],
) -> CheckSettings:
    """Validates ``check_dataset``'s arguments, and makes the settings from them."""
    if depth not in get_args(Depth):
        raise RequestError(f"depth must be one of {get_args(Depth)}, not {depth!r}")
    if repaired is not None and depth == "quick":
        raise RequestError("a quick check does not see most damage, so it cannot write repairs")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 1):
        raise RequestError(f"max_tokens must be 1 or more, not {max_tokens!r}")
    if max_tokens is not None and processor is None:
        raise RequestError("a limit on tokens needs a processor; name its folder with --processor")
    if processor is not None and not trainer.counts_tokens:
        raise RequestError(f"cannot count tokens, since {trainer.title} {trainer.why_not_counted}")
    is_path = isinstance(processor, (str, os.PathLike))
    if processor is not None and not (is_path and os.path.isdir(processor)):
        raise RequestError(f"processor must be the folder of a saved one, not {processor!r:.80}")
    part_defaults = dict(part_defaults)
    hears_videos = bool(part_defaults.pop("use_audio_in_video", False))
    if hears_videos and trainer.name is not None:
        raise RequestError(f"the rules for {trainer.title} know no use_audio_in_video")
    loader = make_loader(image_patch_size, options)
    # Replaced functions cannot follow into another process; the constants do.
    rules = loader.rules.without_functions()
    # A cached or kept result says nothing of its file.
    uncached = replace(loader.options, cache_dir=None, reuse_bytes=0)
    return CheckSettings(
        replace(loader, options=uncached, rules=rules, replaced=Replacements()),
        depth,
        trainer,
        _defaults(part_defaults, trainer),
        None if processor is None else os.path.abspath(processor),
        max_tokens,
        None if repaired is None else os.path.abspath(repaired),
        hears_videos,
    )


def _defaults(given: Mapping[str, Any], trainer: Trainer) -> Defaults:
    defaults, others = split_defaults(given)
    names = {name for each in defaults.values() for name in each}
    if unknown := sorted({*others, *(names & {"size"})} - {*GROUPS.values()}):
        raise RequestError(f"check_dataset does not take {', '.join(unknown)}")
    if trainer.takes is not None and (unknown := sorted(names - {*trainer.takes})):
        raise RequestError(f"{trainer.title} has no setting like {', '.join(unknown)}")
    return {kind: checked(each, kind) for kind, each in defaults.items()}

"""The frameworks that this package knows. Every list of them is made from this table.

A process under ``run`` reads this file by its path as it starts, so it imports nothing of ours and
holds code by name.
"""

from __future__ import annotations

from typing import NamedTuple

UPSTREAM, OMNI = "qwen_vl_utils", "qwen_omni_utils"


class Framework(NamedTuple):
    """``hooks`` and ``rules`` are named from this folder."""

    name: str  # in ``--hosts`` and ``--for``
    adapter: str | None  # the framework whose name switches its adapter on; None if it has none
    hooks: tuple[str, ...] = ()  # modules with a table named HOOKS
    packages: tuple[tuple[str, str], ...] = ()  # those that are hooked, each with its name for pip
    rules: str | None = None  # its class for ``check --for``


FRAMEWORKS = (
    Framework(UPSTREAM, adapter=UPSTREAM),
    Framework(OMNI, adapter=UPSTREAM),
    Framework(
        "swift",
        adapter=UPSTREAM,
        hooks=("swift.adapter", "swift.constants"),
        packages=(("swift", "ms-swift"),),
        rules="swift.rules:Swift",
    ),
    Framework("verl", adapter=UPSTREAM, rules="verl:Verl"),
    Framework(
        "transformers",
        adapter="transformers",
        hooks=("transformers.adapter", "transformers.metadata", "trl"),
        packages=(("transformers", "transformers"), ("datasets", "datasets"), ("trl", "trl")),
        rules="transformers.rules:Transformers",
    ),
    Framework(
        "qwen-vl-finetune", adapter="transformers", rules="transformers.rules:QwenVlFinetune"
    ),
    Framework(
        "llamafactory",
        adapter="llamafactory",
        hooks=("llamafactory.adapter",),
        packages=(("llamafactory", "llamafactory"),),
        rules="llamafactory.rules:LlamaFactory",
    ),
    Framework(
        "lerobot",
        adapter="lerobot",
        hooks=("lerobot", "lerobot_reader"),
        packages=(("lerobot", "lerobot"),),
        rules="rules:LeRobot",
    ),
    Framework(
        "unsloth",
        adapter="unsloth",
        hooks=("unsloth",),
        packages=(("unsloth_zoo", "unsloth-zoo"),),
    ),
    Framework("ovis", adapter=None, rules="ovis:Ovis"),
)

# By each name that ``run --hosts`` takes, and by each that ``check --for`` takes.
ADAPTERS = {each.name: each.adapter for each in FRAMEWORKS if each.adapter is not None}
RULES = {each.name: f"{__package__}.{each.rules}" for each in FRAMEWORKS if each.rules is not None}
# The name for pip of each package that is hooked.
DISTRIBUTIONS = {package: name for each in FRAMEWORKS for package, name in each.packages}

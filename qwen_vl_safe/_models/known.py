"""The families that are known, and how to find the one of a processor, a config or a patch size."""

from __future__ import annotations

from qwen_vl_safe._models import qwen
from qwen_vl_safe._models.family import Family, Processor
from qwen_vl_safe.errors import RequestError

# Where several share a processor or a patch size and nothing tells them apart, the first is taken.
FAMILIES = (
    qwen.QWEN2_5_VL,
    qwen.QWEN2_VL,
    qwen.QWEN3_VL,
    qwen.QWEN3_5,
    qwen.QWEN4,
    qwen.QWEN2_5_OMNI,
    qwen.QWEN3_OMNI,
)


def family_if_known(processor: Processor) -> Family | None:
    """Other processors look like Qwen's and count otherwise, so only the class is believed."""
    for each in type(processor).__mro__:
        alike = [family for family in FAMILIES if family.processor_class == each.__name__]
        if alike:
            template = str(getattr(processor, "chat_template", ""))
            marked = (one for one in alike if one.template_mark and one.template_mark in template)
            return next(marked, alike[0])
    return None


def family_of(processor: Processor) -> Family:
    family = family_if_known(processor)
    if family is not None:
        return family
    names = ", ".join(sorted(family.name for family in FAMILIES))
    raise RequestError(
        f"this needs a Qwen-VL processor, as AutoProcessor.from_pretrained gives for {names} "
        f"(pip install transformers torchvision), not {type(processor).__name__}"
    )


def family_of_model(model_type: str) -> Family | None:
    return next((family for family in FAMILIES if model_type in family.model_types), None)


def possible_families(processor: Processor, config: object) -> list[Family]:
    """The config's family, or else every one that takes this processor."""
    named = family_of_model(getattr(config, "model_type", ""))
    if named is not None:
        return [named]
    shared = family_of(processor).processor_class
    return [family for family in FAMILIES if family.processor_class == shared]


def likely_family(factor: int, merge_size: int) -> Family:
    """For a check that is given a patch size and no processor."""
    alike = (family for family in FAMILIES if family.patch_size * merge_size == factor)
    return next(alike, FAMILIES[0])

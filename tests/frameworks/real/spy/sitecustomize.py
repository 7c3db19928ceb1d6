"""Saves what each call of the model is given, in whichever process the framework trains."""

import os
import sys
import uuid

_seen = []  # by the vision tower, which generate() runs ahead of the model


def _save(module, args, kwargs, output):
    name = type(module).__name__
    if name in ("Qwen3VLVisionModel", "Qwen2VisionTransformerPretrainedModel"):
        _seen.append((args[0], kwargs["grid_thw"]))
    elif name.endswith("VLForConditionalGeneration") and _seen:
        import torch

        pixels, grids = map(torch.cat, zip(*_seen, strict=True))
        tokens = kwargs.get("input_ids")  # ms-swift 3 passes only their embeddings
        inputs = {"input_ids": tokens, "pixel_values": pixels, "grid_thw": grids}
        torch.save(inputs, f"{os.environ['MODEL_INPUTS']}/{uuid.uuid4()}.pt")
        _seen.clear()


class _WhenTheModelIsImported:
    def find_spec(self, name, path, target=None):
        if name.endswith((".modeling_qwen3_vl", ".modeling_qwen2_vl")) and not hasattr(
            self, "hook"
        ):
            from torch.nn.modules.module import register_module_forward_hook

            self.hook = register_module_forward_hook(_save, with_kwargs=True)


sys.meta_path.insert(0, _WhenTheModelIsImported())

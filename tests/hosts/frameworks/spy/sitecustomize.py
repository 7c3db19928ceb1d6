"""Saves what each call of the model is given, in whichever process the framework trains."""

import os
import sys
import uuid

_KEPT = ("input_ids", "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")


def _save(module, args, kwargs, output):
    if type(module).__name__ == "Qwen3VLForConditionalGeneration":
        inputs = {key: kwargs[key] for key in _KEPT if kwargs.get(key) is not None}
        if len(inputs) > 1:
            sys.modules["torch"].save(inputs, f"{os.environ['MODEL_INPUTS']}/{uuid.uuid4()}.pt")


class _WhenTheModelIsImported:
    def find_spec(self, name, path, target=None):
        if name.endswith(".modeling_qwen3_vl") and not hasattr(self, "hook"):
            from torch.nn.modules.module import register_module_forward_hook

            self.hook = register_module_forward_hook(_save, with_kwargs=True)


sys.meta_path.insert(0, _WhenTheModelIsImported())

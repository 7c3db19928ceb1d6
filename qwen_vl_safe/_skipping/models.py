"""The models that a process holds, and whether they are set up to learn."""

from __future__ import annotations

import gc
import sys

# They run or call a model that is no torch module of this process.
_OTHER_RUNTIMES = (
    *("lmms_eval", "lm_eval", "vlmeval", "evalscope"),
    *("vllm", "sglang", "lmdeploy", "tensorrt_llm", "tensorrt", "llama_cpp"),
    *("onnxruntime", "openvino", "jax", "tensorflow", "paddle", "mlx"),
    *("openai", "anthropic", "dashscope", "litellm", "ollama", "tritonclient"),
    *("google.genai", "google.generativeai"),
)
_MANY_FROZEN = 10_000  # objects that gc.freeze() hides; Python 3.12 starts with a few hundred


class Models:
    """It takes a look at every object, so only a bad record asks."""

    def __init__(self) -> None:
        import torch

        gc.collect()
        self.learned: set[int] = set()  # the ids of the parameters that training would change
        self.has_optimizer = False
        modules = []
        for each in gc.get_objects():
            if issubclass(type(each), torch.nn.Module) and "_parameters" in vars(each):
                modules.append(each)
            elif issubclass(type(each), torch.optim.Optimizer):
                self.has_optimizer = True
                for group in getattr(each, "param_groups", ()):
                    self.learned.update(map(id, group["params"]))
        slots = ((module, weight) for module in modules for weight in module._parameters.values())
        owners = [(module, weight) for module, weight in slots if weight is not None]
        trainable = {id(weight) for _, weight in owners if weight.requires_grad}
        # An optimizer may hold copies of the weights, as in mixed precision.
        self.learned = self.learned & trainable or trainable
        self._in_training_mode = any(m.training for m, w in owners if id(w) in self.learned)
        self.may_run_unseen = any(name in sys.modules for name in _OTHER_RUNTIMES)
        self.may_exist = (
            bool(owners)
            or self.has_optimizer
            or any(isinstance(module, torch.jit.ScriptModule) for module in modules)
            or not torch.is_grad_enabled()
            or self.may_run_unseen
            or gc.get_freeze_count() > _MANY_FROZEN
        )

    def may_learn(self, follows_training: bool) -> bool:
        """``follows_training`` says that the process has trained, but not on the loader at hand."""
        if not self.learned:  # bare tensors are trained, or nothing is
            return self.has_optimizer
        # from_pretrained leaves a model in eval mode, and many loops train it so. But one that is
        # in eval mode after training, and meets a new loader, is being evaluated.
        return self._in_training_mode or (self.has_optimizer and not follows_training)

    def are_ready_to_train(self, follows_training: bool) -> bool:
        import torch

        if self._in_training_mode and self.has_optimizer:  # a teacher may want the batch first
            return True
        return torch.is_grad_enabled() and self.may_learn(follows_training)

"""The rule: a DataLoader gives a stand-in only on evidence that one record is as good as another.

The evidence is the user's word, a trainer's word, a backward pass or an optimizer's step since the
loop began, or a process that has no model at all.

Note [The first batch]
No loop can have trained before its first batch, and a bad record there must not end a training run.
So that batch is given on credit, if the process holds a model that is ready to train. The credit is
watched. If that model then runs without gradients, its call raises the record's error, before there
is a result to keep. If the loop comes back for more without having trained, the loader raises it.
"""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from qwen_vl_safe._runtime.imports import when_imported, wrap_on_import
from qwen_vl_safe._skipping.claims import Claim, Need
from qwen_vl_safe._skipping.settings import skip_mode

if TYPE_CHECKING:
    from torch.nn import Module

# "loss" is a validation that gives nothing else, and "results" is any other.
Purpose = Literal["training", "loss", "results", "prediction"]

# They run a model that is no torch module of this process.
_OTHER_RUNTIMES = (
    *("lmms_eval", "lm_eval", "vlmeval", "evalscope"),
    *("vllm", "sglang", "lmdeploy", "tensorrt_llm", "onnxruntime", "llama_cpp"),
)
_MANY_FROZEN = 10_000  # objects that gc.freeze() hides; Python 3.12 starts with a few hundred
_STATED: ContextVar[Purpose | None] = ContextVar("qwen_vl_safe_purpose", default=None)
# Training empties this. So a mark that is still here was made since the process last trained.
_AT_THE_START = object()
_marks: dict[None, object] = {None: _AT_THE_START}


@contextmanager
def stating(purpose: Purpose) -> Iterator[None]:
    """A trainer's word on the batches that are taken in this block."""
    token = _STATED.set("prediction" if _STATED.get() == "prediction" else purpose)
    try:
        yield
    finally:
        _STATED.reset(token)


def stated_purpose() -> Purpose | None:
    return _STATED.get()


def watch_training() -> None:
    wrap_on_import("torch.autograd", "_engine_run_backward", _backward)
    when_imported("torch.optim.optimizer", _watch_optimizers)


def _backward(run: Any, /, *arguments: Any, **keywords: Any) -> Any:
    _marks.clear()
    return run(*arguments, **keywords)


def _watch_optimizers(module: ModuleType) -> None:
    module.register_optimizer_step_post_hook(lambda *_: _marks.clear())


def _mark() -> object:
    return _marks.setdefault(None, object())


def _has_trained_since(mark: object) -> bool:
    return _marks.get(None) is not mark


@dataclass
class Habits:
    """What is known of the loops over one DataLoader."""

    reads_ahead: int = 0  # batches that a wrapper takes before the loop has had its first
    has_trained: bool = False
    rolls_out: bool = False  # it has run its model without gradients, and then trained on that


_habits: dict[int, Habits] = {}  # by the loader's id, since a subclass may have no hash


def habits_of(loader: object) -> Habits:
    if id(loader) not in _habits:
        _habits[id(loader)] = Habits()
        weakref.finalize(loader, _habits.pop, id(loader), None)
    return _habits[id(loader)]


class Loop:
    """One pass over a DataLoader."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._began: object = None
        self._asked = 0  # for so many batches
        self._has_trained = False
        self._has_a_model: bool | None = None  # once that is settled
        self._credit: _Credit | None = None

    def asks_for_a_batch(self) -> None:
        self._asked += 1
        if self._has_trained:
            return
        if self._began is None:
            self._began = _mark()
        elif _has_trained_since(self._began):
            self._has_trained = self._habits.has_trained = True
            if self._credit is not None:
                self._credit.repay()
                self._credit = None
        elif self._credit is not None and not (self._is_opening or self._credit.may_be_gathering):
            self._call_in(self._credit)

    def ends(self) -> None:
        if self._credit is not None and not self._is_opening:
            self._call_in(self._credit)

    def _call_in(self, credit: _Credit) -> NoReturn:
        self._credit = None
        raise credit.call_in()

    @property
    def _is_opening(self) -> bool:
        return self._asked <= 1 + self._habits.reads_ahead

    def permits(self, claim: Claim) -> bool:
        """Whether the batch that was just asked for may hold this stand-in."""
        stated = _STATED.get()
        if stated == "prediction":
            return False
        if claim.need == Need.NOTHING or skip_mode() == "always":
            return True
        if stated is not None:
            return stated != "results"
        if self._has_trained or self._credit is not None:
            return True
        if self._is_opening:  # nothing is settled yet: a loop may make its model at its first batch
            models = _Models()
            if models.are_ready_to_train(self._habits):
                self._credit = _Credit(claim, models, self._habits, self._began)
                return True
            return claim.need == Need.EVIDENCE and not models.may_exist
        if self._has_a_model is None:
            self._has_a_model = _Models().may_exist
        return claim.need == Need.EVIDENCE and not self._has_a_model


class _Models:
    """The models of this process. It takes a look at every object, so only a bad record asks."""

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
        self.may_exist = (
            bool(owners)
            or self.has_optimizer
            or any(isinstance(module, torch.jit.ScriptModule) for module in modules)
            or not torch.is_grad_enabled()
            or any(name in sys.modules for name in _OTHER_RUNTIMES)
            or gc.get_freeze_count() > _MANY_FROZEN
        )

    def are_ready_to_train(self, habits: Habits) -> bool:
        import torch

        if not self.learned:  # bare tensors are trained, or nothing is
            return self.has_optimizer and torch.is_grad_enabled()
        if self._in_training_mode:
            return self.has_optimizer or torch.is_grad_enabled()
        # from_pretrained leaves a model in eval mode, and many loops train it so. But one that is
        # in eval mode after training, and meets a new loader, is being evaluated.
        is_evaluated = _has_trained_since(_AT_THE_START) and not habits.has_trained
        return self.has_optimizer and torch.is_grad_enabled() and not is_evaluated


class _Credit:
    """A stand-in that was given before its loop could train. See Note [The first batch]."""

    def __init__(self, claim: Claim, models: _Models, habits: Habits, began: object) -> None:
        from torch.nn.modules.module import register_module_forward_pre_hook

        self._claim, self._models, self._habits, self._began = claim, models, habits, began
        self._has_run = self._has_rolled_out = False
        self._pid = os.getpid()
        self._watch = register_module_forward_pre_hook(self._before_forward)

    @property
    def may_be_gathering(self) -> bool:
        """Some loops take all the batches of a step before they run the model on any."""
        return self._models.has_optimizer and not self._has_run

    def repay(self) -> None:
        self._watch.remove()
        self._habits.rolls_out |= self._has_rolled_out

    def call_in(self) -> Exception:
        self._watch.remove()
        return self._claim.refusal(_STATED.get())

    def _before_forward(self, module: Module, _: object) -> None:
        import torch

        if torch.compiler.is_compiling():
            return
        if os.getpid() != self._pid or _has_trained_since(self._began):
            self._watch.remove()
            return
        weights = set(map(id, torch.nn.Module.parameters(module)))
        self._has_run |= bool(weights)  # a transform of the data has none
        if weights.isdisjoint(self._models.learned):
            return  # it may be a teacher
        self._watch.remove()
        if torch.is_grad_enabled():
            return
        # Reinforcement learning generates first. Nothing is evaluated in training mode so early.
        is_early = self._began is _AT_THE_START or self._habits.rolls_out
        self._has_rolled_out = is_early and module.training and self._models.has_optimizer
        if not self._has_rolled_out:
            raise self.call_in()

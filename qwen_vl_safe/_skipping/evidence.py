"""The rule: a DataLoader gives a stand-in only on evidence that one record is as good as another.

The evidence is the user's word, a trainer's word, an optimizer's step since the loop began, a
backward pass of a model that may learn, or a process that has no model at all.

Note [The first batch]
No loop can have trained before its first batch, and a bad record there must not end a training run.
So that batch is given on credit, if the process holds a model that is ready to train. The credit is
watched. If that model then runs without gradients, its call raises the record's error, before there
is a result to keep. If the loop comes back for more without having trained, the loader raises it.

A prefetcher, or a resume that passes over batches, takes more than one before the model has run.
Those get a stricter credit, under which no model may run first but the one that learns.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from qwen_vl_safe._runtime.imports import when_imported, wrap_on_import
from qwen_vl_safe._skipping.claims import Claim, Need, own_fetch
from qwen_vl_safe._skipping.models import Models
from qwen_vl_safe._skipping.settings import skip_mode

if TYPE_CHECKING:
    from torch.nn import Module

# "loss" is a validation that gives nothing else, and "results" is any other.
Purpose = Literal["training", "loss", "results", "prediction"]

_STATED: ContextVar[Purpose | None] = ContextVar("qwen_vl_safe_purpose", default=None)
_AT_THE_START = object()
_abandoned: list[_Credit] = []  # by their loops, as after a peek. The next loop forgives them.


class _Event:
    """Each occurrence wipes the mark. So a mark that is still here was made since the last."""

    def __init__(self) -> None:
        self._marks: dict[None, object] = {None: _AT_THE_START}

    def happens(self) -> None:
        self._marks.clear()

    def mark(self) -> object:
        return self._marks.setdefault(None, object())

    def has_happened_since(self, mark: object) -> bool:
        return self._marks.get(None) is not mark


_steps = _Event()  # of any optimizer
_training = _Event()  # a step or a backward pass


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
    _training.happens()
    return run(*arguments, **keywords)


def _watch_optimizers(module: ModuleType) -> None:
    module.register_optimizer_step_post_hook(_after_step)


def _after_step(*_: object) -> None:
    _steps.happens()
    _training.happens()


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
        self._began: _Beginning | None = None
        self._asked = 0  # for so many batches
        self._has_trained = False  # or has at least made a backward pass
        self._is_proven = False  # and that was no mere look at gradients
        self._is_a_dry_run = False
        self._credit: _Credit | None = None

    def asks_for_a_batch(self) -> None:
        self._asked += 1
        if self._has_trained:
            return
        if self._began is None:
            self._began = _Beginning(self._habits)
            while _abandoned:
                _abandoned.pop().forgive()
        elif _training.has_happened_since(self._began.training):
            self._has_trained = self._habits.has_trained = True
            if self._credit is not None:
                self._credit.repay()
                self._credit = None
        elif self._credit is not None and not self._credit.may_be_gathering:
            self._settle()

    def ends(self) -> None:
        if self._credit is not None and self._is_opening:  # a wrapper has read to the end
            self._credit.tighten()
        self._settle()

    def _settle(self) -> None:
        """Ends a credit that the loop has had its chance to repay."""
        if self._credit is None or self._is_opening:
            return
        credit, self._credit = self._credit, None
        if not credit.is_for_a_dry_run:
            raise credit.call_in()
        credit.forgive()

    @property
    def _is_opening(self) -> bool:
        return self._asked <= 1 + self._habits.reads_ahead

    def permits(self, claim: Claim) -> bool:
        """Whether the batch that was just asked for may hold this stand-in."""
        stated, began = _STATED.get(), self._began
        assert began is not None
        if stated == "prediction":
            return False
        if claim.need == Need.NOTHING or skip_mode() == "always":
            return True
        if stated is not None:
            return stated != "results"
        if self._credit is not None or (self._has_trained and self._learns(began)):
            return True
        if self._is_a_dry_run:
            return claim.need == Need.EVIDENCE
        models = Models()
        is_a_dry_run = claim.need == Need.EVIDENCE and not models.may_exist
        may_train = models.are_ready_to_train(began.follows_training)
        if not self._is_opening:  # until then, a loop may still make its model
            self._is_a_dry_run = not models.may_exist
            if not (may_train and _may_gather(models) and began.is_untouched()):
                return is_a_dry_run
        elif not (may_train or is_a_dry_run):
            return False
        self._credit = _Credit(claim, models, self._habits, began, self._is_opening)
        weakref.finalize(self, _abandoned.append, self._credit)
        return True

    def _learns(self, began: _Beginning) -> bool:
        """Saliency maps, attacks and per-record gradients make backward passes too."""
        if not self._is_proven:
            has_stepped = _steps.has_happened_since(began.step)
            self._is_proven = has_stepped or Models().may_learn(began.follows_training)
        return self._is_proven


class _Beginning:
    """How things stood when a loop asked for its first batch."""

    def __init__(self, habits: Habits) -> None:
        self.training, self.step = _training.mark(), _steps.mark()
        self.is_before_training = self.training is _AT_THE_START
        self.follows_training = not (self.is_before_training or habits.has_trained)
        self._operations = _operations_with_gradients()

    def is_untouched(self) -> bool:
        """Whether the loop may have run no model so far. Only a run with gradients would show."""
        return not self.follows_training and self._operations == _operations_with_gradients()


def _operations_with_gradients() -> int:
    from torch._C._autograd import _get_sequence_nr

    return _get_sequence_nr()


def _may_gather(models: Models) -> bool:
    """Some loops take several batches before they run the model, which we must be able to see."""
    return models.has_optimizer and not models.may_run_unseen


class _Credit:
    """A stand-in that was given before its loop could train. See Note [The first batch]."""

    def __init__(
        self, claim: Claim, models: Models, habits: Habits, began: _Beginning, is_first: bool
    ) -> None:
        import torch
        from torch.nn.modules.module import register_module_forward_pre_hook

        self._claim, self._models, self._habits, self._began = claim, models, habits, began
        self._is_lenient = is_first  # a teacher or a rollout may come before the step
        self._was_asked_with_gradients = torch.is_grad_enabled()
        self._has_run = self._has_rolled_out = False
        self._pid = os.getpid()
        self._watch = register_module_forward_pre_hook(self._before_forward)

    @property
    def may_be_gathering(self) -> bool:
        return _may_gather(self._models) and not self._has_run

    @property
    def is_for_a_dry_run(self) -> bool:
        return not self._models.may_exist

    def tighten(self) -> None:
        """For a loop that will not come back, and so could not be told later."""
        self._is_lenient = False

    def forgive(self) -> None:
        self._watch.remove()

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
        if os.getpid() != self._pid or _training.has_happened_since(self._began.training):
            self._watch.remove()
            return
        weights = set(map(id, torch.nn.Module.parameters(module)))
        if not weights or own_fetch() is not None:  # it is a transform of the data
            return
        self._has_run = True
        if not self._models.has_optimizer:  # that, or the model, may have been made since
            self._models = Models()
        if weights.isdisjoint(self._models.learned):
            if not self._may_be_a_teacher():
                raise self.call_in()
            return
        self._watch.remove()
        if torch.is_grad_enabled():
            return
        self._has_rolled_out = module.training and self._may_be_a_rollout()
        if not self._has_rolled_out:
            raise self.call_in()

    def _may_be_a_teacher(self) -> bool:
        """It may also be a moving average that is validated beside the model that learns."""
        is_validation = self._began.follows_training and not self._was_asked_with_gradients
        return self._is_lenient and self._models.has_optimizer and not is_validation

    def _may_be_a_rollout(self) -> bool:
        """Reinforcement learning generates first, and then takes a step."""
        is_early = self._began.is_before_training or self._habits.rolls_out
        can_step = self._models.has_optimizer and self._was_asked_with_gradients
        return self._is_lenient and is_early and can_step

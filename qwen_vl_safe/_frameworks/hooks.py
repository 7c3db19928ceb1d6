"""A hook puts an adapter's function in front of one of a framework's, once that is imported."""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from qwen_vl_safe._frameworks.access import Reads, has_allow_list, vetted_for
from qwen_vl_safe._runtime.imports import when_imported
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import RequestError, VisionError, is_machine_fault, summary_of


def locate(name: str) -> ModuleSpec | None:
    """Where a module is. Unlike ``importlib.util.find_spec``, this imports none of its parents."""
    parent, _, last = name.rpartition(".")
    if not parent:
        module = sys.modules.get(name)
        return importlib.util.find_spec(name) if module is None else module.__spec__
    package = locate(parent)
    folders = (package.submodule_search_locations if package else None) or ()
    return PathFinder.find_spec(last, [str(folder) for folder in folders])  # some are Paths


class Call:
    """One call of a hooked function. Calling it runs the framework's code, with any changes."""

    def __init__(
        self,
        module: ModuleType,
        function: Callable[..., Any],
        bound: inspect.BoundArguments,
        reads: Reads | None = None,
    ) -> None:
        self.module, self.function, self._bound = module, function, bound
        self._reads = reads
        self.their_own_error: Exception | None = None  # what it raised with nothing changed

    def __call__(self, /, **changes: Any) -> Any:
        arguments = self._bound.arguments | changes
        try:
            if self._reads is None:
                return self._call(arguments)
            with ExitStack() as files:
                name = self._reads.parameter
                arguments[name] = vetted_for(self._reads, arguments[name], files)
                return self._call(arguments)
        except Exception as error:
            if not changes:
                self.their_own_error = error
            raise

    def _call(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        return self.function(*bound.args, **bound.kwargs)

    def __getitem__(self, name: str) -> Any:
        """An argument. None if this version of the framework has no such parameter."""
        return self._bound.arguments.get(name)

    def by_name(self) -> dict[str, Any]:
        """All the arguments, with those that ``**kwargs`` gathered among them."""
        named: dict[str, Any] = {}
        parameters = self._bound.signature.parameters
        for name, value in self._bound.arguments.items():
            gathered = parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named.update(value if gathered else {name: value})
        return named

    def sets_only(self, *known: str) -> bool:
        """Whether the call sets only these parameters. An adapter would ignore any other."""
        for name, parameter in self._bound.signature.parameters.items():
            value = self[name]
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in known and (value if variadic else value is not parameter.default):
                _warn_of_misfit(self.module.__name__, f"{self.function.__name__} was given {name}")
                return False
        return True


@dataclass(frozen=True)
class Hook:
    module: str
    function: str  # "name", or "Class.name"
    needs: tuple[str, ...]  # the parameters that the adapter relies on
    adapter: Callable[[Call], Any]
    optional: bool = False  # some of the supported versions lack it
    prepare: Callable[[ModuleType], None] | None = None  # other changes to the module
    uses: tuple[str, ...] = ()  # other names in the module that the adapter relies on
    formerly: str | None = None  # the module's name in older versions of the framework
    steps_aside: bool = True  # if the adapter fails, the framework's own function may run instead
    reads: Reads | None = None  # held to the allow-lists whenever the framework's own function runs

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def apply_on_import(self) -> None:
        when_imported(self.package, self._warn_if_the_module_is_gone)
        for name in self._module_names:
            when_imported(name, self._apply)

    @property
    def _module_names(self) -> tuple[str, ...]:
        return (self.module, self.formerly) if self.formerly else (self.module,)

    def _locate(self) -> ModuleSpec | None:
        return next(filter(None, map(locate, self._module_names)), None)

    def misfit_in_source(self) -> str | None:
        """Why the hook would not apply, from the framework's source.

        Frameworks are slow to import, or need a GPU.
        """
        spec = self._locate()
        if spec is None or spec.origin is None:
            return self._misfit(None, ())
        nodes = list(ast.walk(ast.parse(Path(spec.origin).read_bytes())))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
        class_name, _, wanted = self.function.rpartition(".")
        classes = (node for node in nodes if isinstance(node, ast.ClassDef))
        in_class = [node for each in classes if each.name == class_name for node in each.body]
        for node in [*in_class, *nodes]:  # it may be inherited
            if isinstance(node, ast.FunctionDef) and node.name == wanted:
                parameters = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
                return self._misfit(parameters, names)
        return self._misfit(None, names)

    def _misfit(self, parameters: Collection[str] | None, names: Collection[str]) -> str | None:
        if parameters is None:
            return None if self.optional else f"{self.module}.{self.function} is gone"
        if missing := [name for name in self.needs if name not in parameters]:
            return f"{self.module}.{self.function} no longer takes {', '.join(missing)}"
        if missing := [name for name in self.uses if name not in names]:
            return f"{self.module}.{missing[0]} is gone"
        return None

    def _warn_if_the_module_is_gone(self, package: ModuleType) -> None:
        if not any(name in sys.modules for name in self._module_names) and not self._locate():
            self._go_without(self._misfit(None, ()))

    def _go_without(self, problem: str | None) -> None:
        if problem is not None and self.steps_aside and has_allow_list():
            raise RequestError(
                f"this version of {self.package} cannot be held to allowed_hosts or "
                f"allowed_folders ({problem}); change its version, or leave it out of --hosts"
            )
        _warn_of_misfit(self.module, problem)

    def _apply(self, module: ModuleType) -> None:
        class_name, _, name = self.function.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, name, None)
        # Every class seems to have ``__call__``, since its metaclass does.
        if not callable(original) or (name == "__call__" and name not in dir(owner)):
            self._go_without(self._misfit(None, ()))
            return
        signature = inspect.signature(original)
        if problem := self._misfit(signature.parameters, vars(module)):
            self._go_without(problem)
            return

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return self._run(Call(module, original, bound, self.reads))

        if self.prepare is not None:
            self.prepare(module)
        if not class_name:
            _rebind_everywhere(name, original, hooked)
        elif isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod)):
            setattr(owner, name, staticmethod(hooked))  # ``original`` needs no instance
        else:
            setattr(owner, name, hooked)

    def _run(self, call: Call) -> Any:
        """A signature cannot show that a version returns another type, or lacks an attribute.

        An adapter's verdict on a file is a ``VisionError``. Any other error may be such a misfit,
        and the framework's own function settles that: if the input is at fault, it raises too.
        """
        try:
            return self.adapter(call)
        except Exception as error:
            stands = isinstance(error, VisionError) or is_machine_fault(error)
            if stands or error is call.their_own_error or not self.steps_aside:
                raise
            if self.reads is None and has_allow_list():  # their function may read anything
                raise
            result = call()
            _warn_of_misfit(self.module, f"{self.function} gave {summary_of(error)}")
            return result
        finally:
            call.their_own_error = None  # its traceback leads back here, and would pin the media


def guard(module: str, function: str, reads: Reads, formerly: str | None = None) -> Hook:
    """A hook that only holds a framework's loader to the allow-lists, if this version has it."""
    needs = (reads.parameter,)
    return Hook(
        module, function, needs, Call.__call__, optional=True, formerly=formerly, reads=reads
    )


def _rebind_everywhere(name: str, original: object, replacement: object) -> None:
    """Puts the hook in modules that took the function by ``from ... import`` before ``install``."""
    for names in namespaces():
        if names.get(name) is original:
            names[name] = replacement


def namespaces() -> list[dict[str, Any]]:
    """The globals of every module that is imported. ``vars`` would wake a lazy one."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    return [object.__getattribute__(module, "__dict__") for module in modules]


def _warn_of_misfit(module: str, problem: str | None) -> None:
    package = module.partition(".")[0]
    if problem is not None:
        warn_once(
            f"the adapter does not fit this version or use of {package} ({problem}), so what it "
            "loads that way is neither repaired nor recorded; `qwen-vl-safe doctor` has more",
            topic=("misfit", package),
        )

"""Reads a module of upstream's without importing it: its constants, and a digest of the rest."""

from __future__ import annotations

import ast
import hashlib
import math
import os
from pathlib import Path
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind", "ctx")


class Source:
    def __init__(self, path: Path) -> None:
        self._path = path
        statements = ast.parse(path.read_bytes(), path).body
        self._settings = [each for each in statements if _sets_a_constant(each)]
        self._code = [each for each in statements if not _sets_a_constant(each)]

    def fingerprint(self) -> str:
        """The same under every Python, whatever the constants, comments, hints and layout."""
        return hashlib.sha256(ascii(_plain(self._code)).encode()).hexdigest()[:16]

    def constants(self) -> dict[str, Any]:
        """Runs the assignments alone, since they may read the environment or one another.

        Raises:
            NameError: One needs more of the module than that.
        """
        names: dict[str, Any] = {"math": math, "os": os}
        exec(compile(ast.Module(self._settings, []), self._path, "exec"), names)
        return {name: value for name, value in names.items() if _is_constant(name)}

    def names_used(self) -> set[str]:
        nodes = [node for statement in self._code for node in ast.walk(statement)]
        return {node.id for node in nodes if isinstance(node, ast.Name)}


def _sets_a_constant(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign):
        targets = [statement.target]
    else:
        return False
    return all(isinstance(each, ast.Name) and _is_constant(each.id) for each in targets)


def _is_constant(name: str) -> bool:
    return name.isupper() and not name.startswith("_") and name != "VIDEO_READER_BACKENDS"


def _plain(node: object) -> object:
    """A tree as lists. ``ast.dump`` would show the empty fields that each Python adds."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 pads some with empty strings
        return ["f", _plain([each for each in node.values if getattr(each, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    kept = [[name, _plain(value)] for name, value in fields if name not in _IGNORED_FIELDS]
    return [type(node).__name__, kept]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

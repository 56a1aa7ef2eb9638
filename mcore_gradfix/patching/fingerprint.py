"""Recognise the very function in which a fault was measured, where no trial can call it."""

import ast
import functools
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from .declaration import Unsupported
from .introspection import defined, target
from .source import syntax_of

_MEANS_NOTHING = frozenset({"annotation", "returns", "type_comment", "kind"})


def is_as_measured(module: str, attribute: str, *fingerprints: str) -> bool:
    """Whether the function under the wrappers is one of these. `tools.fingerprints` finds them."""
    function = defined(module, attribute)
    return _of_function(function, function.__code__) in fingerprints


def first_changed(module: str, measured: Mapping[str, str]) -> str | None:
    """`measured` has each function's fingerprints, with spaces between. One may be "absent"."""
    for name, fingerprints in measured.items():
        if target(module, name) is None:
            if "absent" not in fingerprints:
                return name
        elif not is_as_measured(module, name, *fingerprints.split()):
            return name
    return None


def require_as_measured(module: str, measured: Mapping[str, str]) -> None:
    if name := first_changed(module, measured):
        raise Unsupported(f"{name} is not the code in which the fault was measured")


@functools.cache
def _of_function(function: FunctionType, _: CodeType) -> str | None:
    node = syntax_of(function)
    return None if node is None else fingerprint(node)


def fingerprint(function: ast.FunctionDef) -> str:
    """The same on every Python, whatever the layout, comments, docstrings and annotations.

    If it has decorators or f-strings, a second part after a hyphen stands for those and their text.
    """
    details: list[str] = []
    statements = _digest(_outline(function, details))
    return f"{statements}-{_digest(repr(details))[:6]}" if details else statements


def _digest(outline: str) -> str:
    import hashlib  # slow, and not needed before a framework has imported it

    return hashlib.sha256(outline.encode()).hexdigest()[:10]


def _outline(node: Any, details: list[str]) -> str:
    """Reads as nested tuples of a node's type and its fields. Jobs wait for this as they start."""
    kind = type(node)
    if kind is ast.Name:  # the commonest by far
        return f"('Name', [('id', {node.id!r}), ('ctx', ('{type(node.ctx).__name__}', []))])"
    if kind is list:
        return f"[{', '.join([_outline(e, details) for e in node if not _is_docstring(e)])}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.JoinedStr):
        details.append(_template(node, details))
        values = [each.value for each in node.values if isinstance(each, ast.FormattedValue)]
        return _outline(values, details)
    fields = []
    for name, value in ast.iter_fields(node):
        if name == "decorator_list" and value:
            details.append(f"{vars(node)['name']}: {_outline(value, details)}")
        elif value is not None and value != [] and name not in _MEANS_NOTHING:
            fields.append(f"('{name}', {_outline(value, details)})")
    return f"('{kind.__name__}', [{', '.join(fields)}])"


def _template(string: Any, details: list[str]) -> str:
    """In one piece, since Python 3.12 cuts the text into other pieces."""
    return "".join(
        f"{{{each.conversion}:{_outline(each.format_spec, details)}}}"
        if type(each) is ast.FormattedValue
        else each.value.replace("{", "{{")
        for each in string.values
    )


def _is_docstring(node: object) -> bool:
    return type(node) is ast.Expr and isinstance(node.value, ast.Constant)

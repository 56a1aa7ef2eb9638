"""Recognise the very function in which a fault was measured, where no trial can call it."""

import ast
import functools
from types import CodeType, FunctionType
from typing import Any

from .introspection import defined
from .source import syntax_of

_LEFT_OUT = frozenset({"annotation", "returns", "type_comment", "kind", "decorator_list"})


def is_as_measured(module: str, attribute: str, *fingerprints: str) -> bool:
    """Whether the function under the wrappers is one of these. `tools.fingerprints` finds them.

    One that is given without its second part stands for any decorators and any text in f-strings.
    """
    function = defined(module, attribute)
    found = _of_function(function, function.__code__)
    return found is not None and (found in fingerprints or found.partition("-")[0] in fingerprints)


@functools.cache
def _of_function(function: FunctionType, _: CodeType) -> str | None:
    node = syntax_of(function)
    return None if node is None else fingerprint(node)


def fingerprint(function: ast.FunctionDef) -> str:
    """The same on every Python, whatever the layout, comments, docstrings and annotations.

    If it has decorators or f-strings, a second part after a hyphen stands for those and their text.
    """
    details: list[object] = []
    statements = _digest(_outline(function, details))
    return f"{statements}-{_digest(details)[:6]}" if details else statements


def _digest(outline: object) -> str:
    import hashlib  # slow, and not needed before a framework has imported it

    return hashlib.sha256(repr(outline).encode()).hexdigest()[:10]


def _outline(node: Any, details: list[object]) -> object:
    if type(node) is list:
        return [_outline(each, details) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    if type(node) is ast.JoinedStr:
        details.append(_template(node, details))
        fields = (each for each in node.values if isinstance(each, ast.FormattedValue))
        return [_outline(each.value, details) for each in fields]
    if decorators := getattr(node, "decorator_list", None):
        details.append((getattr(node, "name", ""), _outline(decorators, details)))
    return type(node).__name__, [
        (name, _outline(value, details))
        for name in node._fields
        if name not in _LEFT_OUT and (value := getattr(node, name, None)) not in (None, [])
    ]


def _template(node: ast.JoinedStr, details: list[object]) -> str:
    """In one piece, since Python 3.12 cuts the text into other pieces."""
    text = ""
    for each in node.values:
        if isinstance(each, ast.FormattedValue):
            text += f"{{{each.conversion}:{_outline(each.format_spec, details)}}}"
        elif isinstance(each, ast.Constant):
            text += str(each.value).replace("{", "{{")
    return text


def _is_docstring(node: object) -> bool:
    return type(node) is ast.Expr and isinstance(node.value, ast.Constant)

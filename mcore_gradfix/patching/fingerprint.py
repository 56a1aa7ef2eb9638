"""Recognise the very function in which a fault was measured, where no trial can call it."""

import ast
import functools
import hashlib
import inspect
import linecache
from types import CodeType

from .introspection import defined

_MEANS_NOTHING = frozenset({"annotation", "returns", "type_comment", "kind", "decorator_list"})


def is_as_measured(module: str, attribute: str, *fingerprints: str) -> bool:
    """Whether the function under the wrappers is one of these. `tools.fingerprints` finds them."""
    return _of_code(defined(module, attribute).__code__) in fingerprints


@functools.cache
def _of_code(code: CodeType) -> str | None:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if not lines:
        return None
    source = "".join(inspect.getblock(lines))
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return next(map(fingerprint, functions), None)


def fingerprint(function: ast.FunctionDef) -> str:
    """The same on every Python, whatever the layout, comments, docstrings and annotations."""
    return hashlib.sha256(repr(_outline(function)).encode()).hexdigest()[:10]


def _outline(node: object) -> object:
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.JoinedStr):  # Python 3.12 cuts its text into other pieces
        return [
            _outline(each.value) for each in node.values if isinstance(each, ast.FormattedValue)
        ]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _MEANS_NOTHING)
    return type(node).__name__, [(name, _outline(v)) for name, v in fields if v not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

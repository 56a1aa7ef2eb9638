"""See through the wrappers that other libraries, and we, have put around a function.

Not everyone uses `functools.wraps`: a profiler's `def wrapper(*args, **kwargs)` keeps the original
in a closure, a global, an attribute or a registry.
"""

import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_LINKS = ("__wrapped__", "func", "__func__")
_HOPS = 3  # from a wrapper to what it calls, as in `self.saved["forward"]`
_MOST_SAVED = 256  # a larger container holds data


def wrapped_callables(outermost: object) -> Iterator[Any]:
    """`outermost` and whatever it may pass a call on to, from the outside in."""
    pending = deque([outermost])
    seen: dict[int, object] = {}  # holds each, so that no id is used again
    while pending:
        layer = pending.popleft()
        if id(layer) not in seen and callable(layer) and not isinstance(layer, type):
            seen[id(layer)] = layer
            yield layer
            pending += _callees(layer)


def definition(
    outermost: object, name: str | None = None, module: str | None = None
) -> FunctionType | None:
    """The function that does the work under the wrappers. `name` is the one that it should have.

    Another library may have replaced it with one of another name, which then counts. One that takes
    any arguments is taken for a wrapper, unless `module` defines it under that name.
    """

    def likelihood(function: FunctionType) -> tuple[bool, bool, bool, int]:
        code = function.__code__
        is_telling = not _passes_on(function) or code.co_argcount > 1
        is_private = code.co_name.startswith("__") and str(name).endswith(code.co_name)
        is_named = is_telling and (code.co_name == name or is_private)
        is_at_home = code.co_name == name and function.__globals__.get("__name__", "") == module
        return is_named, is_at_home, is_telling, code.co_argcount if is_named else 0

    functions = (layer for layer in wrapped_callables(outermost) if isinstance(layer, FunctionType))
    return max((f for f in functions if "__wrapped__" not in vars(f)), key=likelihood, default=None)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _passes_on(function: FunctionType) -> bool:
    return bool(function.__code__.co_flags & inspect.CO_VARARGS)


def _callees(layer: Any) -> list[object]:
    linked = [getattr(layer, link, None) for link in _LINKS]
    if isinstance(layer, functools.partial):
        return [*linked, *layer.args, *layer.keywords.values()]
    if isinstance(layer, FunctionType):
        return [*linked, *_saved_by(layer)]
    method, owner = (
        getattr(layer, "__func__", type(layer).__call__),
        getattr(layer, "__self__", layer),
    )
    names = method.__code__.co_names if isinstance(method, FunctionType) else ()
    return [*linked, *_reached([] if isinstance(owner, type) else [owner], names)]


def _saved_by(function: FunctionType) -> list[object]:
    saved = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            saved.append(cell.cell_contents)
        except ValueError:  # an empty cell
            continue
    if _is_ours(function):
        return []  # `__wrapped__` says it all
    names = function.__code__.co_names
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    if _passes_on(function) and function.__code__.co_argcount <= 1:
        return _reached([*saved, *named.values()], names)
    # Most globals of a function that does work of its own are helpers, known by their own names.
    return saved + [
        value
        for name, value in named.items()
        if isinstance(value, FunctionType) and (value.__name__ != name or _is_ours(value))
    ]


def _is_ours(function: FunctionType) -> bool:
    return function.__globals__.get("__package__") == __package__


def _reached(values: list[object], names: Iterable[str]) -> list[object]:
    """`values`, their items, and their attributes of these names. No code of theirs is run."""
    found = list(values)
    for _ in range(_HOPS):
        values = [held for value in values for held in _held(value, names)]
        found += values
    return found


def _held(value: object, names: Iterable[str]) -> list[object]:
    if type(value) in (dict, list, tuple):
        items: Any = value
        return [*(items.values() if type(value) is dict else items)][:_MOST_SAVED]
    if inspect.ismodule(value) or isinstance(value, type):
        return []  # it would lead to a whole library, or back to the wrapper
    return [
        held for name in names if (held := inspect.getattr_static(value, name, None)) is not None
    ]

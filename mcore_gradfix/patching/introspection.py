"""Learn about the installed frameworks without importing them."""

import functools
import gc
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def module_exists(name: str) -> bool:
    """`importlib.util.find_spec` would import the module's parents to find out."""
    if sys.modules.get(name) is not None:
        return True
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a fabricated module with no spec
        return True
    for part in parts:
        if spec is None:
            break
        # A bare name, because a namespace package's spec looks its parent up in `sys.modules`.
        folders = [*(spec.submodule_search_locations or ())]
        spec = next(filter(None, (_find_in(folder, part) for folder in folders)), None)
    return spec is not None


def _find_in(folder: str, name: str) -> Any:
    spec = PathFinder.find_spec(name, [folder])
    if spec is not None and spec.origin is None:
        spec.submodule_search_locations = [f"{folder}/{name}"]
    return spec


def wrapped_callables(outermost: object) -> Iterator[Any]:
    """`outermost` and whatever it may pass a call on to: not everyone uses `functools.wraps`."""
    pending, seen = [outermost], set()
    while pending:
        function = pending.pop()
        if id(function) in seen or not callable(function) or isinstance(function, type):
            continue
        seen.add(id(function))
        yield function
        pending += [getattr(function, link, None) for link in ("__wrapped__", "func", "__func__")]
        if isinstance(function, FunctionType):
            pending += _closed_over(function)
        elif isinstance(function, functools.partial):
            pending += [*function.args, *function.keywords.values()]


def _closed_over(function: FunctionType) -> list[object]:
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    # Only a global that is one of our wrappers: any other is a helper, not the wrapped function.
    values = [value for value in values if _is_our_wrapper(value)]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # an empty cell
            continue
    return [*values, *(function.__defaults__ or ())]


def _is_our_wrapper(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__package__") == __package__


def mentions(function: object, *words: str) -> bool:
    """Whether the code of `function`, under any wrappers, has all these names or strings."""
    # Hooks ask at every step. Other callables may be unhashable, or keep an object alive.
    words_of = _remembered_words if isinstance(function, FunctionType) else _words
    return words_of(function).issuperset(words)


def _words(function: object) -> set[object]:
    found: set[object] = set()
    pending = [getattr(layer, "__code__", None) for layer in wrapped_callables(function)]
    while pending:
        code = pending.pop()
        if isinstance(code, CodeType):
            found.update(code.co_names, code.co_varnames, code.co_consts)
            pending += code.co_consts
    return found


_remembered_words = functools.cache(_words)


def arguments(function: Any, /, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
    """The arguments of this call, by name."""
    return _signature(function).bind(*args, **kwargs).arguments


def parameter_names(function: Any) -> list[str]:
    return [*_signature(function).parameters]


_signature = functools.cache(inspect.signature)


def live_instances(cls: type) -> list[Any]:
    """Every Megatron object of this class that the process has built and still holds."""
    distributed: ModuleType | None = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return []  # none can exist yet, which spares the usual job a walk over its heap
    if not _instances(cls):
        return []
    gc.collect()  # a discarded model lingers in reference cycles
    return _instances(cls)


def _instances(cls: type) -> list[Any]:
    classes = [cls]
    for known in classes:
        classes += type.__subclasses__(known)
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), cls)]

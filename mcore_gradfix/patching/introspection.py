"""Learn about the installed frameworks without importing them."""

import functools
import gc
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .declaration import Unsupported
from .layers import definition


def installed_version(distribution: str) -> str | None:
    """A checkout of Megatron-LM holds over the package in the image, and has no metadata."""
    info = (
        sys.modules.get("megatron.core.package_info") if distribution == "megatron-core" else None
    )
    return getattr(info, "__shortversion__", None) or version_in_metadata(distribution)


@functools.cache
def version_in_metadata(distribution: str) -> str | None:
    import importlib.metadata  # slow, unless a framework has imported it by now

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
        spec = importlib.util.find_spec(top) if top in sys.modules else _on_path(top, *sys.path)
    except ValueError:  # a fabricated module with no spec
        return True
    for part in parts:
        if spec is None:
            break
        # A bare name, because a namespace package's spec looks its parent up in `sys.modules`.
        folders = [*map(str, spec.submodule_search_locations or ())]  # transformers' is a Path
        spec = next(filter(None, (_find_in(folder, part) for folder in folders)), None)
    return spec is not None


@functools.cache
def _on_path(top: str, *_: str) -> Any:
    """Remembered for each path, since every patch that waits asks again for each model."""
    return importlib.util.find_spec(top)


@functools.cache
def _find_in(folder: str, name: str) -> Any:
    spec = PathFinder.find_spec(name, [folder])
    if spec is not None and spec.origin is None:
        spec.submodule_search_locations = [f"{folder}/{name}"]
    return spec


def target(module: str, attribute: str) -> Any:
    """What `module.attribute` is at this moment, wrappers and all, or `None`."""
    try:
        found = sys.modules[module]
        return _getter(attribute)(found) if attribute and found is not None else found
    except (KeyError, AttributeError):
        return None


@functools.cache
def _getter(attribute: str) -> Callable[[Any], Any]:
    owner, _, name = attribute.rpartition(".")
    if not (owner and hasattr(None, name)):
        return operator.attrgetter(attribute)
    of_owner = operator.attrgetter(owner)  # it may be None, which has an `__init__`
    return lambda module: None if (found := of_owner(module)) is None else getattr(found, name)


def defined(module: str, attribute: str) -> FunctionType:
    """The function under all the wrappers of `module.attribute`."""
    outermost = target(module, attribute)
    # Hooks ask at every step. Other callables may be unhashable, or keep an object alive.
    find = _known_definition if type(outermost) is FunctionType else _definition
    if (function := find(outermost, module, attribute)) is None:
        why = "is not a Python function" if callable(outermost) else "does not exist"
        raise Unsupported(f"{module}.{attribute} {why}")
    return function


def _definition(outermost: Any, module: str, attribute: str) -> FunctionType | None:
    return definition(outermost, attribute.rpartition(".")[2], module)


def arguments(function: Any, /, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
    """The arguments of this call, by the names that the function under the wrappers gives them.

    A wrapper may take more of them, or supply some.
    """
    names = (_known_names if type(function) is FunctionType else _names)(function)
    return dict(zip(names.by_position, args, strict=False)) | kwargs


class _Names(NamedTuple):
    by_position: tuple[str, ...]
    every: tuple[str, ...]


def _names(function: Any) -> _Names:
    parameters = signature_of(function).parameters
    by_position = (name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL)
    return _Names((*by_position,), (*parameters,))


_known_definition, _known_names = functools.cache(_definition), functools.cache(_names)


def call_with(function: Any, changes: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make this call with some arguments changed, whether they came by position or by name."""
    positional = parameter_names(function)[: len(args)]
    changed = [changes.get(name, value) for name, value in zip(positional, args, strict=False)]
    by_name = {name: value for name, value in changes.items() if name not in positional}
    return function(*changed, *args[len(changed) :], **kwargs | by_name)


def parameter_names(function: Any) -> list[str]:
    return [*(_known_names if type(function) is FunctionType else _names)(function).every]


def signature_of(
    function: Any, name: str | None = None, own: inspect.Signature | None = None
) -> inspect.Signature:
    own = own or inspect.signature(function)
    is_class_method = isinstance(getattr(function, "__self__", None), type)
    if is_class_method or "__signature__" in getattr(function, "__dict__", ()):
        return own
    hides_names = any(each.kind is each.VAR_POSITIONAL for each in own.parameters.values())
    return inspect.signature(definition(function, name) or function) if hides_names else own


def live_instances(cls: type) -> list[Any]:
    """Every object of this class that the process has built and still holds."""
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

"""Call a function once a module is imported.

wrapt can too, but importing it brings asyncio, which takes as long as loading every patch.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(name: str, hook: Callable[[ModuleType], object]) -> None:
    """At once, if it already is. An error in `hook` comes out of the import."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
        return
    _waiting.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """It asks the other finders. One that does likewise then comes back here."""
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            vars(spec)["loader"] = _Loader(name, spec.loader)
        return spec


class _Loader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), attribute)

    def exec_module(self, module: ModuleType) -> None:
        # Libraries choose how to read a module's files by the type of its loader.
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        if module.__spec__ is not None and vars(module.__spec__)["loader"] is self:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _waiting.pop(self._name, ()):
            hook(module)


_FINDER = _Finder()

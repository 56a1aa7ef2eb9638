"""Finds the patches: each public module in a framework's folder declares one, as `PATCH`."""

import dataclasses
import importlib
import os
import pkgutil
from collections.abc import Iterator

from ..frameworks import discover as discover_frameworks
from ..patching import Patch

# An install puts the frameworks' folders here. A checkout keeps them in its top-level `patches/`.
if not any(found.ispkg for found in pkgutil.iter_modules(__path__)):
    __path__.append(os.path.join(os.path.dirname(os.path.dirname(__path__[0])), "patches"))


def discover() -> list[Patch]:
    known = [each.name for each in discover_frameworks()]
    folders = (each.name for each in pkgutil.iter_modules(__path__) if each.ispkg)
    patches = [patch for folder in folders for patch in _patches_in(folder, known)]
    if not patches:
        raise ImportError(f"this install of mcore-gradfix is broken: no patches in {__path__}")
    return patches


def _patches_in(name: str, known: list[str]) -> Iterator[Patch]:
    folder = importlib.import_module(f"{__name__}.{name}")
    framework, oldest = vars(folder).get("FRAMEWORK", ""), vars(folder).get("OLDEST")
    if framework not in (*known, None):
        raise ImportError(
            f"patches/{name}/__init__.py must set FRAMEWORK to one of "
            f"{', '.join(map(repr, known))}, or to None if its patches need no model"
        )
    for found in pkgutil.iter_modules(folder.__path__):
        if not found.name.startswith("_"):
            patch: Patch = importlib.import_module(f"{folder.__name__}.{found.name}").PATCH
            if patch.fix_model and framework is None:
                raise ImportError(
                    f"{patch.name} needs a model, but patches/{name} has no FRAMEWORK"
                )
            yield dataclasses.replace(patch, oldest=oldest, framework=framework)

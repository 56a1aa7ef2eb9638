"""Finds the patches: each public module in a framework's folder declares one, as `PATCH`."""

import dataclasses
import importlib
import os
import pkgutil

from ..patching import Patch

# An install puts the frameworks' folders here. A checkout keeps them in its top-level `patches/`.
if not any(found.ispkg for found in pkgutil.iter_modules(__path__)):
    __path__.append(os.path.join(os.path.dirname(os.path.dirname(__path__[0])), "patches"))


def discover() -> list[Patch]:
    patches = [
        _load(found.name)
        for found in pkgutil.walk_packages(__path__, f"{__name__}.")
        if not found.ispkg and "._" not in found.name
    ]
    if not patches:
        raise ImportError(f"this install of mcore-gradfix is broken: no patches in {__path__}")
    return patches


def _load(name: str) -> Patch:
    patch: Patch = importlib.import_module(name).PATCH
    folder = vars(importlib.import_module(name.rpartition(".")[0]))
    framework = folder.get("FRAMEWORK", "megatron")
    return dataclasses.replace(patch, oldest=folder.get("OLDEST"), framework=framework)

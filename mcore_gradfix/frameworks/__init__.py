"""What we know of each framework's objects, in one module or folder each.

One that declares a `FRAMEWORK` is found here. That record is all that the engine, the guard, the
recorder and the launchers need. No framework is imported at the top of such a module.
"""

import importlib
import pkgutil

from ..patching.framework import Framework


def discover() -> list[Framework]:
    names = (found.name for found in pkgutil.iter_modules(__path__, f"{__name__}."))
    return [
        each for name in names if (each := vars(importlib.import_module(name)).get("FRAMEWORK"))
    ]

"""Examine the stack once in the test process, and not again in each of its forked ranks."""

import contextlib
import functools
import sys
from types import FunctionType

from mcore_gradfix.patches import discover

_PATCHES = "mcore_gradfix.patches."


@functools.cache
def examine_ahead(modules_imported):
    """Each patch remembers its answer, which may change once more modules are imported."""
    for patch in discover():
        if patch.examine and all(map(sys.modules.get, patch.required_modules)):
            with contextlib.suppress(Exception):  # a rank will then say why
                patch.examine()


def forget_examinations():
    """For a rank that rewrites a helper of the function by which an answer is remembered."""
    modules = [each for name, each in sys.modules.items() if name.startswith(_PATCHES)]
    for found in (each for module in modules for each in vars(module).values()):
        cells = found.__closure__ or () if isinstance(found, FunctionType) else ()
        for each in (found, *(cell.cell_contents for cell in cells)):
            if isinstance(each, type(examine_ahead)):
                each.cache_clear()

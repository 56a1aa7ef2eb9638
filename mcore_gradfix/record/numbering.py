"""How many steps a job had taken before this process took its first, as its own log counts them."""

import contextlib
import operator
import sys
import traceback
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ..patching.framework import Framework


def steps_taken(optimizer: Any, frameworks: Iterable[Framework], own_count: int | None) -> int:
    """It is called before an update, with the optimizer or the framework's object that makes it."""
    loops = {at: path for each in frameworks for at, path in each.step_counts.items()}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if path := loops.get(frame.f_globals.get("__name__", "")):
            with contextlib.suppress(AttributeError, TypeError):
                return int(operator.attrgetter(path)(SimpleNamespace(**frame.f_locals)))
    if own_count is not None:
        return own_count
    with contextlib.suppress(Exception):  # a wrapper may have no state of its own
        # Fused optimizers count for a group, and torch's for each parameter.
        holders = (*optimizer.param_groups, *(each for _, each in optimizer.state.items()))
        return max(int(each.get("step", 0)) for each in holders)
    return 0

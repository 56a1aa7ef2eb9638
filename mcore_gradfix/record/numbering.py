"""How many steps a job had taken before this process took its first, as its own log counts them."""

import contextlib
import operator
import sys
import traceback
from types import SimpleNamespace
from typing import Any

# By the module of a trainer's loop, where the variables of its functions have the count.
_TRAINERS = {
    "transformers.trainer": "self.state.global_step",
    "swift.megatron.trainers.base": "self.state.iteration",
    "megatron.training.training": "args.curr_iteration",
    "megatron.bridge.training.train": "global_state.train_state.step",
}


def steps_taken(optimizer: Any) -> int:
    """It is called before an update, by the optimizer or DeepSpeed's engine that makes it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if path := _TRAINERS.get(frame.f_globals.get("__name__", "")):
            with contextlib.suppress(AttributeError, TypeError):
                return int(operator.attrgetter(path)(SimpleNamespace(**frame.f_locals)))
    if isinstance(count := getattr(optimizer, "global_steps", None), int):
        return count
    with contextlib.suppress(Exception):  # a wrapper may have no state of its own
        # Fused optimizers count for a group, and torch's for each parameter.
        holders = (*optimizer.param_groups, *(each for _, each in optimizer.state.items()))
        return max(int(each.get("step", 0)) for each in holders)
    return 0

"""What the user asked of `average_in_collective`, and changing it without touching their config."""

import copy
import dataclasses
import weakref
from typing import Any

from mcore_gradfix.patching import Context

NAME = "average_in_collective"

# By id, since configs are not hashable. Any config that is not here counts as the user's choice,
# copies and those made before `apply()` included.
_left_to_default: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def on_config_init(_: Context, wrapped: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(config, *args, **kwargs)
    positional = [field.name for field in dataclasses.fields(config)][: len(args)]
    if NAME not in kwargs and NAME not in positional and not getattr(config, NAME):
        _left_to_default[id(config)] = config


def on_config_setattr(_: Context, wrapped: Any, config: Any, name: str, value: Any) -> None:
    wrapped(config, name, value)
    if name == NAME:
        _left_to_default.pop(id(config), None)


def requested(context: Context, ddp_config: Any) -> bool | None:
    """The user's value, if they gave one. `apply()` wins: its caller may not own the script."""
    if context.options.average_in_collective is not None:
        return context.options.average_in_collective
    if id(ddp_config) in _left_to_default and not getattr(ddp_config, NAME):
        return None
    return bool(getattr(ddp_config, NAME))


def honour(context: Context, value: bool, why_true_fails: str | None) -> bool:
    if value and why_true_fails:
        context.warn(f"cleared the flag, because {why_true_fails}")
        return False
    return value


def with_flag(context: Context, ddp_config: Any, value: bool, module: Any) -> Any:
    """`ddp_config` if it has `value`, or else a copy that does: pipeline chunks share one."""
    if getattr(ddp_config, NAME) == value:
        return ddp_config
    changed = copy.copy(ddp_config)
    setattr(changed, NAME, value)
    context.changed(
        "averaged in the data-parallel collective (same gradient, no factor removed)"
        if value
        else "scaled and then summed over data-parallel ranks (flag cleared)",
        sum(parameter.requires_grad for parameter in module.parameters()),
    )
    return changed


def warn_that_it_stays(context: Context, wrapper: str, flag: bool) -> None:
    """The gradient is the same, but the user has asked for the other value."""
    context.warn(f"apply() came too late for a {wrapper} model: its flag stays {flag}")

"""Megatron's distributed checkpoints: what a patch keeps in one, and what to tell of one."""

import sys
from collections.abc import Callable
from typing import Any

from ...patching import Context, Hook, arguments, call_with

MODULE = "megatron.core.dist_checkpointing"
# By the module that shows a trainer. Those that are built on another come before it.
_WEIGHTS_ALONE = {
    "swift.megatron": "pass --no_load_optim true",
    "verl.workers": "take optimizer out of checkpoint.load_contents",
    "megatron.bridge.training": "set checkpoint.load_optim=False",
    "megatron.training": "pass --no-load-optim",
}


def how_to_load_weights_alone() -> str:
    ways = (how for module, how in _WEIGHTS_ALONE.items() if module in sys.modules)
    return next(ways, "leave the optimizer out of what you load")


def keeping(
    to_save: Callable[[Any], Any], on_load: Callable[[Context, Any, Any, Any], None]
) -> tuple[Hook, Hook]:
    """Hooks that keep plain data beside the tensors, where a job without the patch ignores it.

    `to_save(sharded_state_dict)` gives it, alike on every rank, or `None`. `on_load` gets the
    context, what was asked for, the folder, and the data or `None`.
    """

    def save(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        request = arguments(wrapped, *args, **kwargs)["sharded_state_dict"]
        if (data := to_save(request)) is None:
            return wrapped(*args, **kwargs)
        with_ours = {**request, f"mcore_gradfix.{context.name}": data}
        return call_with(wrapped, {"sharded_state_dict": with_ours}, *args, **kwargs)

    def load(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        given = arguments(wrapped, *args, **kwargs)
        asked = addresses_in(given["sharded_state_dict"])
        result = wrapped(*args, **kwargs)
        state = result[0] if isinstance(result, tuple) else result
        on_load(context, asked, given["checkpoint_dir"], state.get(f"mcore_gradfix.{context.name}"))
        return result

    takes = ("sharded_state_dict", "checkpoint_dir")
    return (
        Hook(MODULE, "save", save, optional=True, takes=takes),
        Hook(MODULE, "load", load, optional=True, takes=takes),
    )


def addresses_in(sharded: Any) -> set[int]:
    """Of the tensors in a sharded state dict, by which a model knows its own weights there."""
    if isinstance(sharded, dict | list):
        return set().union(
            *map(addresses_in, sharded.values() if isinstance(sharded, dict) else sharded)
        )
    data: Any = getattr(sharded, "data", None)
    return {data.data_ptr()} if hasattr(data, "data_ptr") else set()

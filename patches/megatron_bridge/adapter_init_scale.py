"""Draw a new adapter at the scale that one rank would, whatever the layout.

Xavier's and Kaiming's rules take the scale from a tensor's shape, and Megatron-Bridge gives them
one rank's shard. A row-parallel layer's first factor then starts up to the square root of TP too
large. The patch scales each draw to the whole factor's shape. A loaded adapter is not affected.
"""

import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    faulty,
    first_changed,
    fixed,
    require_as_measured,
)

from ._adapters import PACKAGE, UTILS, adapted, has_sharded_factors

_CHOOSE = "ParallelLinearAdapter._get_init_fn"
_SIZES = ("in_features", "out_features", "dim")
_IS_SCALED = "mcore_gradfix_scaled_its_draws"
_CLASSES = ("GroupedExpertLinearAdapter", "SharedOuterGroupedExpertAdapter")  # of later releases
_BY_A_SHARD = {
    "ParallelLinearAdapter._get_init_fn": "2ae39a037c",
    "ParallelLinearAdapter.__init__": "21c488a538 5ada9a701f f2ddb81432 e73ae2d30a",
    "GroupedExpertLinearAdapter.__init__": "absent ac92e15007 7e5027ab2f 6cdc404f4d",
    "SharedOuterGroupedExpertAdapter.__init__": "absent 0664b9a690",
}
_BY_THE_WHOLE = {
    "ParallelLinearAdapter._get_init_fn": "3c7ee9fbc8",
    "ParallelLinearAdapter.__init__": "4f5a1852eb",
}

_shapes: contextvars.ContextVar[Iterator[tuple[int, int]] | None] = contextvars.ContextVar(
    "shapes", default=None
)
"""Of the whole factors of the adapter that is being built, in the order that it draws them."""


def _examine() -> Examination:
    if first_changed(UTILS, _BY_THE_WHOLE) is None:
        return fixed("this release tells its rules the whole factor's shape")
    require_as_measured(UTILS, _BY_A_SHARD)
    return faulty("the rules go by the shape of a shard")


def _build(_: Context, wrapped: Any, adapter: Any, /, *args: Any, **kwargs: Any) -> None:
    inputs, outputs, rank = map(arguments(wrapped, adapter, *args, **kwargs).__getitem__, _SIZES)
    token = _shapes.set(iter([(rank, inputs), (outputs, rank)]))
    try:
        wrapped(adapter, *args, **kwargs)
    finally:
        _shapes.reset(token)
    setattr(adapter, _IS_SCALED, True)


def _choose(context: Context, wrapped: Any, adapter: Any, init_method: str) -> Any:
    draw, whole = wrapped(adapter, init_method), next(_shapes.get() or iter(()), None)
    if whole is None or init_method not in ("xavier", "kaiming"):
        return draw

    def draw_as_if_whole(tensor: Any) -> Any:
        from megatron.core import parallel_state

        ranks = (
            getattr(adapter, "ep_group", None) or parallel_state.get_expert_model_parallel_group()
        )
        experts = [len(tensor) * ranks.size()] if tensor.dim() == 3 else []
        factor = _scale(init_method, [*experts, *whole]) / _scale(init_method, tensor.shape)
        result = draw(tensor)
        if factor != 1:
            tensor.data.mul_(factor)
            context.changed("of a new adapter drawn at one rank's scale (was a shard's)", 1)
        return result

    return draw_as_if_whole


def _scale(rule: str, shape: Sequence[int]) -> float:
    """Up to a constant, with the fans as torch counts them."""
    outputs, inputs, *rest = shape
    return float((math.prod(rest) * (inputs + outputs * (rule == "xavier"))) ** -0.5)


def _fix_model(context: Context, model: Any) -> None:
    for _, adapter in adapted(model):
        if has_sharded_factors(adapter) and not hasattr(adapter, _IS_SCALED):
            weight = adapter.linear_out.weight
            if adapter.linear_out.tp_group.size() > 1 and not weight.is_meta and not weight.any():
                context.warn(
                    "apply() came after a new adapter was built, so unless it is loaded, its scale "
                    "is that of a shard; call apply() earlier"
                )
                return


PATCH = Patch(
    name="adapter_init_scale",
    fault="A new adapter's scale depends on the layout",
    trigger="Megatron-Bridge's LoRA or DoRA without a saved adapter, with TP > 1, or with EP > 1 "
    "and an adapter for each expert",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.6.2"),
    acts_on_sound_jobs=True,
    examine=_examine,
    hooks=(
        Hook(UTILS, _CHOOSE, _choose, takes=("init_method",)),
        Hook(UTILS, "ParallelLinearAdapter.__init__", _build, takes=_SIZES),
        *(
            Hook(UTILS, f"{name}.__init__", _build, takes=_SIZES, releases=Releases("0.6", "999"))
            for name in _CLASSES
        ),
    ),
    fix_model=_fix_model,
)

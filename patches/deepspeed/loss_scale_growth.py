"""Raise a dynamic loss scale after the update, not before it.

The optimizers raise it first, and then divide gradients that carry the old scale by the new one.
That step, one in each `loss_scale_window`, is halved, and so is the norm that clips it.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, overridden

from ._engine import ENGINE_MODULE, NEWEST, OLDEST, UPDATE


def _update(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = engine.optimizer
    # LoCo rescales its error buffer by the change that it sees during the step.
    if not hasattr(optimizer, "_update_scale") or getattr(optimizer, "zeropp_loco_param", None):
        return wrapped(engine, *args, **kwargs)
    update_scale, put_off = optimizer._update_scale, []

    def lower_now_and_raise_later(has_overflow: Any = False) -> None:
        if has_overflow:
            update_scale(has_overflow)
        else:
            put_off.append(has_overflow)

    with overridden(optimizer, "_update_scale", lower_now_and_raise_later):
        result = wrapped(engine, *args, **kwargs)
    before = optimizer.loss_scale
    for has_overflow in put_off:
        update_scale(has_overflow)
    if optimizer.loss_scale != before:
        what = "unscaled by the old loss scale in a step that raises it"
        context.changed_in(engine, what, engine.module.parameters())
    return result


PATCH = Patch(
    name="loss_scale_growth",
    fault="The step in which the loss scale doubles is halved",
    trigger="fp16 with a dynamic loss scale, once in each loss_scale_window steps",
    harm={Harm.FACTOR_ON_ALL: "in one step of each window"},
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    idempotent=True,  # with the scale held still, any way to take it off gives the same
    hooks=(Hook(ENGINE_MODULE, UPDATE, _update, takes=("lr_kwargs",)),),
)

"""Count the ranks of a TP group as one, since they take the same batch.

Older releases multiply the loss by all ranks, TP ranks among them. All of them divide the count of
labels by TP even if they have not gathered it, as under `average_tokens_across_devices=False`.
"""

import functools
from typing import Any

from mcore_gradfix.frameworks.transformers.trainer import MODULE, tp_size
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    arguments,
    call_with,
    faulty,
    fixed,
)

from ._trials import COUNT, LOSS, counted_ones, methods, weights_of_losses


@functools.cache
def _is_multiplied(has_layout: bool, averages: bool, *_: Any) -> bool:
    job = {"ranks": 2, "tp": 2, "has_layout": has_layout, "averages": averages}
    (weight,) = weights_of_losses(counted_ones, (4,), **job)  # type: ignore[arg-type]
    if weight not in (1, 2):
        raise Unsupported(f"Trainer weights a step by {weight} at TP=2")
    return weight == 2


def _examine() -> Examination:
    if any(_is_multiplied(True, averages, *methods()) for averages in (False, True)):
        return faulty("a step at TP=2 weighs twice as much as on one rank")
    return fixed("a step at TP=2 weighs as much as on one rank")


def _factor(context: Context, trainer: Any, averages: bool) -> int:
    tp, layout = tp_size(trainer), getattr(trainer.accelerator, "parallelism_config", None)
    if tp == 1 or bool(trainer.args.average_tokens_across_devices) != averages:
        return 1
    if not _is_multiplied(layout is not None and layout.tp_size > 1, averages, *methods()):
        return 1
    what = f"scaled for the data-parallel ranks alone (removed x{tp})"
    context.changed_in(trainer, what, trainer.model.parameters())
    return tp


def _on_count(
    context: Context, wrapped: Any, trainer: Any, batch_samples: Any, *args: Any, **kwargs: Any
) -> Any:
    """Before the division, which rounds down."""
    return wrapped(trainer, batch_samples * _factor(context, trainer, False), *args, **kwargs)


def _on_loss(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not in the count itself: subclasses that multiply rightly use that too."""
    count = arguments(wrapped, trainer, *args, **kwargs).get(COUNT)
    if count is None or (factor := _factor(context, trainer, True)) == 1:
        return wrapped(trainer, *args, **kwargs)
    return call_with(wrapped, {COUNT: count * factor}, trainer, *args, **kwargs)


PATCH = Patch(
    name="trainer_tp_count",
    fault="The loss, and so every gradient, is multiplied by TP",
    trigger="Trainer with TP > 1: always on older releases, and on all of them with "
    "average_tokens_across_devices=False",
    symptom=Symptom(("factor",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=("https://github.com/huggingface/transformers/pull/45994",),
    package="transformers",
    affected=Releases("4.57.0", "5.27.1"),
    examine=_examine,
    hooks=(
        Hook(MODULE, "Trainer._get_num_items_in_batch", _on_count, takes=("batch_samples",)),
        Hook(MODULE, LOSS, _on_loss, takes=(COUNT,)),
    ),
)

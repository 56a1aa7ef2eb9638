"""Give each micro-batch's loss its share of the step, whatever the model does with the token count.

`Trainer` guesses from a model's signature whether its loss is divided by the step's count of
labels. If it wrongly thinks so, nothing divides the loss by the accumulation steps, and it is
multiplied by the ranks. That hits most classifiers, T5, and every balancing loss. If it wrongly
thinks not, the step is a mean of means, in which a short sample's tokens weigh more.

The patch makes no such guess. It hands the model the count of the average micro-batch, and divides
the result by the number of micro-batches. It weights each term that is a plain mean by its share
of the step's labels. A balancing loss becomes the mean over the micro-batches.

A classifier's gradient and logged loss, and a balancing loss, become smaller by the accumulation
steps times the ranks. To keep the balancing that you had, multiply `router_aux_loss_coef` by that.

A loss of your own is weighted only if it is the model's, or one plain mean from a loss function of
torch. One that you divide by `num_items_in_batch`, add up from terms, or compute in your own
`training_step` is left alone, so check that script.

A mean over tokens still weighs as its micro-batch under context parallelism, with several GPUs in
one process, in a compiled loss that is no decoder's, and if the model masks labels by itself. With
class weights, a micro-batch weighs as its labels. The count takes one small gather in a step.
"""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from mcore_gradfix.frameworks.transformers.items import COUNTING, splits_its_batch
from mcore_gradfix.frameworks.transformers.trainer import MODULE, tp_size
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    overridden,
    unknown,
)

from ._micro_batch import MicroBatch, left_alone
from ._terms import seeing_terms
from ._trials import COUNT, LOSS, STEP, mean_of_one, methods, weights_of_losses

_current: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)


@functools.cache
def _examined(*_: Any) -> Examination:
    as_counted = weights_of_losses(mean_of_one, (1, 3), takes_count=True, ranks=3)
    as_mean = weights_of_losses(mean_of_one, (1, 3), takes_count=False, ranks=3)
    if (as_counted, as_mean) == ([3, 3], [0.5, 0.5]):
        return faulty("a loss that ignores the count is not weighted by its share of the step")
    return unknown(f"Trainer weights two micro-batches' means by {as_counted} or {as_mean}")


@functools.cache
def _multiplier(*_: Any, **job: Any) -> float:
    return weights_of_losses(mean_of_one, (1,), **job)[0]


def _multiplier_of(trainer: Any) -> float:
    """By which `compute_loss` makes up for the average over the ranks."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    return _multiplier(
        *methods(),
        ranks=trainer.accelerator.num_processes,
        tp=tp_size(trainer),
        has_layout=layout is not None and layout.tp_size > 1,
        averages=bool(trainer.args.average_tokens_across_devices),
        n_gpu=max(trainer.args.n_gpu, 1),
    )


def _on_step(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    has_own_scale = getattr(layout, "sp_size", 1) > 1  # Ulysses counts its tokens itself
    if has_own_scale or trainer in left_alone or not splits_its_batch(trainer):
        return wrapped(trainer, *args, **kwargs)
    given = arguments(wrapped, trainer, *args, **kwargs)
    micro_batch = MicroBatch(context, trainer, given["inputs"], given.get(COUNT))
    compute_loss = trainer.compute_loss

    def outermost(*args: Any, **kwargs: Any) -> Any:
        return micro_batch.final_loss(compute_loss(*args, **kwargs))

    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(micro_batch))
        stack.enter_context(overridden(trainer, "compute_loss", outermost))
        if trainer.args.n_gpu < 2:  # DataParallel's replicas are threads
            stack.enter_context(seeing_terms(trainer, micro_batch.on_term))
        return wrapped(trainer, *args, **kwargs)


def _on_loss(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    micro_batch = _current.get()
    if micro_batch is None or micro_batch.trainer is not trainer:
        return wrapped(trainer, *args, **kwargs)
    given = arguments(wrapped, trainer, *args, **kwargs)

    def compute(count: Any) -> Any:
        changes = {COUNT: count, "return_outputs": True}
        return call_with(wrapped, changes, trainer, *args, **kwargs)

    loss, outputs = micro_batch.stock_loss(compute, given.get(COUNT), _multiplier_of(trainer))
    return (loss, outputs) if given.get("return_outputs") else loss


PATCH = Patch(
    name="trainer_loss_weight",
    fault="A micro-batch's loss is multiplied by the accumulation steps and the ranks, or a step "
    "is a mean of micro-batches' means",
    trigger="Trainer with gradient accumulation or several ranks, and a loss that is not wholly "
    "divided by the step's token count: most classifiers, T5, vision-language models, MoE "
    "balancing losses",
    symptom=Symptom(("factor", "direction")),
    harm={
        Harm.FACTOR_ON_ALL: "if the loss ignores the count",
        Harm.REWEIGHTED_LOSS: "with a balancing loss, or samples of unequal length",
    },
    upstream=(
        "https://github.com/huggingface/transformers/issues/47688",
        "https://github.com/huggingface/transformers/issues/48690",
    ),
    package="transformers",
    affected=Releases("4.57.0", "5.27.1"),
    examine=lambda: _examined(*methods()),
    hooks=(
        COUNTING,
        Hook(MODULE, STEP, _on_step, takes=("inputs", COUNT)),
        Hook(MODULE, LOSS, _on_loss, takes=("return_outputs", COUNT)),
    ),
)

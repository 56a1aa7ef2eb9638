"""Normalise the critic's loss by the whole batch, as verl does the actor's.

verl's engines add up the micro-batches' losses. The value loss is a mean over each, so the critic's
gradient grows with their number, and a token of a short micro-batch weighs more. The logged loss
stays as it was.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    defined,
    faulty,
    fixed,
    overridden,
    parameter_names,
    target,
)

_MODULE, _ALGORITHMS = "verl.workers.utils.losses", "verl.trainer.ppo.core_algos"
_OF_THE_BATCH = ("dp_size", "batch_num_tokens", "global_batch_size")


def _examine() -> Examination:
    if {*_OF_THE_BATCH} <= {*parameter_names(defined(_ALGORITHMS, "compute_value_loss"))}:
        return fixed("this release's value loss takes the size of the whole batch")
    return faulty("the value loss knows only its micro-batch")


def _value_loss(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given, (own, metrics) = arguments(wrapped, *args, **kwargs), wrapped(*args, **kwargs)
    sizes = {key: given["data"][key] for key in _OF_THE_BATCH if key in given["data"]}
    if "batch_num_tokens" not in sizes:  # no engine has called it
        return own, metrics
    if given["config"].loss_agg_mode != "token-mean" and sizes.get("global_batch_size") is None:
        context.stop(
            "the critic's batch does not say how many sequences it has, so its loss cannot be "
            "normalised. Set the critic's loss_agg_mode to token-mean, or upgrade to verl 0.9"
        )
        return own, metrics
    sizes["loss_scale_factor"] = getattr(given["config"], "loss_scale_factor", None)
    algorithms = target(_ALGORITHMS, "")
    context.note("the value loss is normalised by the whole batch", log=True)
    with overridden(algorithms, "agg_loss", functools.partial(algorithms.agg_loss, **sizes)):
        return wrapped(*args, **kwargs)[0], metrics


PATCH = Patch(
    name="verl_value_loss",
    fault="The critic's loss is a mean over each micro-batch, and those means are added up",
    trigger="PPO with a critic on verl's engine workers, and several micro-batches",
    harm=Harm.FACTOR_ON_ALL,
    upstream=("https://github.com/verl-project/verl/issues/6957",),
    package="verl",
    affected=Releases("0.7.0", "0.8.0"),
    examine=_examine,
    idempotent=True,
    hooks=(Hook(_MODULE, "value_loss", _value_loss, takes=("config", "data")),),
)

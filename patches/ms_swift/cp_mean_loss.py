"""Take a micro-batch's mean loss over all its tokens, not over each CP rank's.

Without `calculate_per_token_loss`, Megatron divides each rank's loss by that rank's own targets. So
a rank that has few of them, beside a prompt, weights them most. The patch adds an all-reduce of
one number to each micro-batch.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command with
`--calculate_per_token_loss false` and `--context_parallel_size 2`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, trial_of

from ._ranks import OnFirstRank

_MODULE, _CLASS = "swift.megatron.trainers.trainer", "MegatronTrainer"
_LOSS = f"{_CLASS}.loss_func"


@trial_of(_MODULE, _LOSS)
def _examine(loss: Any) -> Examination:
    """This rank has one target, and the other CP rank three. DDP averages over the two."""
    import torch

    with OnFirstRank(_LOSS, cp=2, total=4) as trial:
        settings = Blank(context_parallel_size=2, calculate_per_token_loss=False)
        trainer = trial.instance(target(_MODULE, _CLASS), args=settings, mcore_013=True)
        losses = torch.ones(1, 1, requires_grad=True)
        value, tokens, _ = trial.copy(loss)(trainer, losses, labels=torch.zeros(1, 1).long())
        weight = float(torch.autograd.grad(value, losses)[0] / tokens) / 2
    if weight == 1 / 4:
        return fixed("this release takes the mean over all CP ranks' tokens")
    if weight == 1 / 2:
        return faulty("each CP rank takes the mean over its own tokens")
    return unknown(f"{_LOSS} weights a token in a way that we do not know")


def _loss(context: Context, wrapped: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(trainer, *args, **kwargs)
    if trainer.args.calculate_per_token_loss or trainer.args.context_parallel_size == 1:
        return result
    import torch
    from megatron.core import parallel_state

    (loss, tokens, metrics), group = result, parallel_state.get_context_parallel_group()
    total = tokens.clone()
    torch.distributed.all_reduce(total, group=group)
    context.note("took the mean loss over all CP ranks' tokens (was each rank's own)", log=True)
    return loss * group.size(), total, metrics


PATCH = Patch(
    name="cp_mean_loss",
    fault="A token's weight in the loss depends on how many targets its CP rank has",
    trigger="megatron sft and pt with CP > 1 and calculate_per_token_loss turned off",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="ms-swift",
    affected=Releases("4.0.0", "4.6.0"),
    found_by_feature=True,
    examine=_examine,
    hooks=(Hook(_MODULE, _LOSS, _loss, takes=("output_tensor", "labels")),),
)

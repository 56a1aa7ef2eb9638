"""Take a micro-batch's mean loss over all its tokens, not over each CP rank's.

Without `calculate_per_token_loss`, Megatron's schedule divides each rank's loss by that rank's own
count of targets. So a rank that has few of them, beside a prompt, weights them most. The patch adds
an all-reduce of one number to each micro-batch. With equal counts, it changes no bit.

A loss function may weight its loss by its rank's share itself. The patch sees that if the function
also reports its plain sum and count, as Megatron-LM's and ms-swift's do. Otherwise skip the patch.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

from . import _schedule


@trial_of(_schedule.MODULE, _schedule.CALC_LOSS)
def _examine(calc_loss: Any) -> Examination:
    """This rank has one target, and the other CP rank three. DDP averages over the two."""
    import torch

    collectives = {"all_reduce": lambda own, **_: own.mul_(4)}
    with Trial(_schedule.CALC_LOSS, collectives, parallel_state=Inert()) as trial:
        loss, _ = trial.copy(calc_loss)(
            model=Blank(),
            output_tensor=torch.ones(()),
            loss_func=lambda output: (output, torch.tensor(1), {}),
            config=Blank(context_parallel_size=2),
            vp_stage=None,
            collect_non_loss_data=False,
            num_microbatches=1,
            forward_data_store=[],
            cp_group_size=2,
            is_last_stage=True,
        )
    if float(loss) / 2 == 1 / 4:
        return fixed("this release takes the mean over all CP ranks' tokens")
    if float(loss) / 2 == 1 / 2:
        return faulty("each CP rank takes the mean over its own tokens")
    return unknown(f"{_schedule.CALC_LOSS} weights a token in a way that we do not know")


def _calc_loss(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    given = arguments(wrapped, *args, **kwargs)
    config, loss_func = given["config"], given["loss_func"]
    ranks = given.get("cp_group_size") or getattr(config, "context_parallel_size", 1)
    if ranks == 1 or config.calculate_per_token_loss or not torch.is_grad_enabled():
        return wrapped(*args, **kwargs)

    def weighted(*args: Any, **kwargs: Any) -> Any:
        outputs = loss_func(*args, **kwargs)
        if kwargs.get("non_loss_data") or len(outputs) != 3:
            return outputs
        loss, tokens, report = outputs
        context.note("took the mean loss over all CP ranks' tokens (was each rank's own)", log=True)
        group = _schedule.groups(given["model"])[2]
        return loss * _weight(loss.detach(), tokens, report, group), tokens, report

    return call_with(wrapped, {"loss_func": loss_func and weighted}, *args, **kwargs)


def _weight(loss: Any, tokens: Any, report: Any, group: Any) -> Any:
    import torch

    own = tokens.to(loss.device).reshape(()).float()
    torch.distributed.all_reduce(total := own.clone(), group=group)
    weight = torch.where(total > 0, group.size() * own.clamp(min=1) / total, 1)
    for each in report.values() if isinstance(report, dict) else [report]:
        if isinstance(each, torch.Tensor) and each.shape == (2,) and each.device == loss.device:
            is_weighted = (each[1] == own) & ((loss - each[0] * weight).abs() < 1e-6 * loss.abs())
            weight = torch.where(is_weighted.reshape(()), 1, weight)
    return weight


PATCH = Patch(
    name="cp_mean_loss",
    fault="A token's weight in the loss depends on how many targets its CP rank has",
    trigger="CP > 1 with masked tokens and without calculate_per_token_loss, in any trainer",
    symptom=Symptom(("factor", "direction"), needs=("CP",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7513",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(_schedule.hook(_calc_loss),),
)

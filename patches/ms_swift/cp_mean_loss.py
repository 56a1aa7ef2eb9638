"""Take a micro-batch's mean loss over all its tokens, not over each CP rank's.

Without `calculate_per_token_loss`, Megatron divides each rank's loss by that rank's own targets. So
a rank that has few of them, beside a prompt, weights them most. The patch adds an all-reduce of
one number to each micro-batch.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command with
`--calculate_per_token_loss false` and `--context_parallel_size 2`.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases


def _loss(context: Context, wrapped: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(trainer, *args, **kwargs)
    if trainer.args.calculate_per_token_loss or trainer.args.context_parallel_size == 1:
        return result
    import torch
    from megatron.core import parallel_state

    (loss, tokens, metrics), group = result, parallel_state.get_context_parallel_group()
    # Both grow alike if the tokens are a total already, so nothing is corrected twice.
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
    hooks=(
        Hook(
            "swift.megatron.trainers.trainer",
            "MegatronTrainer.loss_func",
            _loss,
            takes=("output_tensor", "labels"),
        ),
    ),
)

"""Add up the micro-batches of GRPO's token-mean losses, instead of averaging them.

DAPO, CISPO and FIPO divide each micro-batch's loss by the whole batch's tokens. Megatron then
divides it again, by the number of micro-batches on a rank. So the gradient depends on DP and on the
micro-batch size, and is too small on one rank too. The patch also corrects the logged loss.

The gradient norm grows by that number of micro-batches, so a run may be clipped more often.
FIPO shares the others' code, and is not tested.

To see it, give `mcore-gradfix check --unpatched --` a `megatron rlhf --rlhf_type grpo` command with
`--loss_type dapo`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    defined,
    mentions,
)

_MODULE, _LOSS = "swift.megatron.trainers.grpo_trainer", "MegatronGRPOTrainer.loss_func"
_OVER_THE_BATCH = ("dapo", "cispo", "fipo")


def _not_needed() -> str | None:
    loss = defined(_MODULE, _LOSS)
    if mentions(loss, "num_microbatches"):
        return "this release multiplies the loss by the number of micro-batches"
    if not mentions(loss, "num_items_in_batch", "get_data_parallel_world_size"):
        raise Unsupported(f"{_LOSS} is not known to divide by the whole batch's tokens")
    return None


def _loss(context: Context, wrapped: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(trainer, *args, **kwargs)
    if trainer.loss_type not in _OVER_THE_BATCH or (count := trainer.args.num_microbatches) == 1:
        return result
    if len(result) != 2:  # Megatron scales a loss that comes with its tokens in another way
        context.warn(f"{_LOSS} returns what we do not know, so it may be /{count}")
        return result
    loss, metrics = result
    context.note(f"added up the micro-batches of {trainer.loss_type} (was /{count})", log=True)
    return loss * count, {**metrics, "loss": metrics["loss"] * count}


PATCH = Patch(
    name="dapo_micro_batches",
    fault="The gradients of DAPO, CISPO and FIPO are divided by the number of micro-batches",
    trigger="GRPO with the loss dapo, cispo or fipo, and several micro-batches on a rank",
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="ms-swift",
    affected=Releases("4.0.0", "4.5.3"),
    found_by_feature=True,
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _LOSS, _loss, takes=("output_tensor", "data")),),
)

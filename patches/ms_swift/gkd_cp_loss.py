"""Give GKD's loss its whole gradient under CP, and let a rank without targets take part.

The loss is summed over CP by an all-reduce that autograd does not see, and then divided by CP as if
it did. A rank that has only prompt tokens returns a constant, skips its backward pass, and leaves
the others waiting.

To see it, give `mcore-gradfix check --unpatched --` a `megatron rlhf --rlhf_type gkd` command with
`--context_parallel_size 2`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    arguments,
    defined,
    mentions,
    target,
)

_MODULE, _CLASS = "swift.megatron.trainers.gkd_trainer", "MegatronGKDTrainer"
_LOSS = f"{_CLASS}.loss_func"


def _not_needed() -> str | None:
    loss = defined(_MODULE, _LOSS)
    if mentions(loss, "num_tokens"):
        return "this release returns each rank's own sum, and its number of tokens"
    reducer = "cp_reduce" if target(_MODULE, "cp_reduce") else f"{_CLASS}.generalized_jsd_loss"
    names = {*defined(_MODULE, reducer).__code__.co_names}
    is_unseen = names >= {"distributed", "all_reduce"} and not names & {"nn", "apply"}
    if not (is_unseen and mentions(loss, "get_context_parallel_world_size")):
        raise Unsupported(f"{_LOSS} is not known to divide its gradient by CP")
    return None


def _loss(context: Context, wrapped: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    loss, *rest = wrapped(trainer, *args, **kwargs)
    if (cp := trainer.args.context_parallel_size) > 1:
        logits = arguments(wrapped, trainer, *args, **kwargs)["output_tensor"]
        context.note(f"gave GKD's loss its whole gradient (was /{cp})", log=True)
        loss = loss * cp if loss.requires_grad else loss * cp + logits[:0].sum()
    return loss, *rest


PATCH = Patch(
    name="gkd_cp_loss",
    fault="GKD's gradients are divided by CP, and a rank without targets hangs the job",
    trigger="GKD with CP > 1",
    harm={Harm.FACTOR_ON_ALL: "", Harm.CRASH: ""},
    upstream=(),
    package="ms-swift",
    affected=Releases("4.0.0", "4.5.3"),
    found_by_feature=True,
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _LOSS, _loss, takes=("output_tensor",)),),
)

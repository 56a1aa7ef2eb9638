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
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._gkd import LOSS, MODULE, gradient


@trial_of(MODULE, LOSS)
def _examine(loss: Any) -> Examination:
    """A second CP rank doubles the tokens. That halves a mean's gradient, and leaves a sum's."""
    (alone, _), (shared, is_a_sum) = gradient(loss), gradient(loss, cp=2)
    share = round(float(shared.norm() / alone.norm()), 3)
    if share == (1 if is_a_sum else 1 / 2):
        return fixed("this release gives each CP rank's tokens their whole gradient")
    if share == 1 / 4 and not is_a_sum:
        return faulty("the gradient of the mean over all CP ranks' tokens is divided by CP")
    return unknown(f"{LOSS} depends on CP in a way that we do not know")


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
    examine=_examine,
    hooks=(Hook(MODULE, LOSS, _loss, takes=("output_tensor",)),),
)

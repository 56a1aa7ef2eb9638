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
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    require_as_measured,
    target,
    unknown,
)
from mcore_gradfix.patching.examination import Answer
from mcore_gradfix.patching.trial import Blank, trial_of

from ._ranks import OnFirstRank

_MODULE, _CLASS = "swift.megatron.trainers.grpo_trainer", "MegatronGRPOTrainer"
_LOSS = f"{_CLASS}.loss_func"
_COUNT = f"{_CLASS}._generate_and_score_completions"
_COUNTS_THE_WHOLE_BATCH = "e76d028989 93cddd9973 fc61b9e9e1 e92574af2a"  # 4.0.0 to 4.5.3
_OVER_THE_BATCH = ("dapo", "cispo", "fipo")


def _examine() -> Examination:
    """A fix may also be in the count of tokens, which the loss is handed."""
    found = _try_the_loss()
    if found.answer is Answer.FAULTY:
        require_as_measured(_MODULE, {_COUNT: _COUNTS_THE_WHOLE_BATCH})
    return found


@trial_of(_MODULE, _LOSS)
def _try_the_loss(loss: Any) -> Examination:
    """Four micro-batches on each of two ranks have eight tokens in all.

    Megatron averages over those eight micro-batches, so each has to give its token a weight of 1.
    """
    weights = {_weight_of_a_token(loss, kind) for kind in ("dapo", "cispo")}
    if weights == {1}:
        return fixed("this release makes up for Megatron's average over micro-batches")
    if weights == {1 / 4}:
        return faulty("the loss is divided by the whole batch's tokens, and then averaged")
    return unknown(f"{_LOSS} weights a token in a way that we do not know")


class _Discarded(dict[str, list[Any]]):
    """Metrics that stay empty."""

    def __missing__(self, _: str) -> list[Any]:
        return []


def _weight_of_a_token(loss: Any, kind: str) -> float:
    import torch

    def alone(own: Any, **_: Any) -> Any:
        return own

    with OnFirstRank(_LOSS, dp=2, total=2, gather=alone, gather_object=alone) as trial:
        trainer = trial.instance(
            target(_MODULE, _CLASS),
            args=Blank(num_microbatches=4, report_to=()),
            loss_type=kind,
            beta=0.0,
            epsilon_low=0.2,
            epsilon_high=1.2,
            importance_sampling_level="token",
            unwrapped_models=[Blank(training=True)],
            _step=0,
            steps_per_generation=2,
            _metrics={"train": _Discarded()},
            _all_reduce_metric=alone,
        )
        logps, one = torch.zeros(1, 1, requires_grad=True), torch.ones(1, 1)
        batch = {
            "completion_mask": one.bool(),
            "truncated_mask": None,
            "num_items_in_batch": torch.tensor(8),
            "old_per_token_logps": logps.detach(),
        }
        # Releases differ in where they look for these.
        data = batch | {"advantages": one[0], "per_token_logps": logps, "seq_lengths": one[0]}
        value, _ = trial.copy(loss)(
            trainer, logps, data | {"grpo_batch": Blank(advantages=one, **batch)}
        )
        return -float(torch.autograd.grad(value, logps)[0])


def _loss(context: Context, wrapped: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(trainer, *args, **kwargs)
    if trainer.loss_type not in _OVER_THE_BATCH or (count := trainer.args.num_microbatches) == 1:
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
    examine=_examine,
    hooks=(Hook(_MODULE, _LOSS, _loss, takes=("output_tensor", "data")),),
)

"""Take each expert's share in `global_aux_loss` over all of the step's tokens so far.

Upstream averages the counts over the micro-batches so far, and divides by the tokens of the present
one. A short micro-batch after long ones then has too large a loss. With micro-batches of one size,
the patch changes nothing. The logged loss stays upstream's.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    Trial,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, trial_of

from . import _router
from ._attached import scale_attached_loss

_KIND = "global_aux_loss"
_METHOD = f"{_router.CLASS}._apply_{_KIND}"
_FIRST_SIZE = "_gradfix_rows_of_the_first_micro_batch"


@trial_of(_router.MODULE, _METHOD)
def _examine(apply: Any) -> Examination:
    """With one expert, its share is 1 whatever the sizes."""
    import torch

    def counted(routing_map: Any, **_: Any) -> Any:
        return routing_map.sum(0), len(routing_map), len(routing_map)

    shares: list[float] = []
    with Trial(
        _METHOD,
        get_tokens_per_expert_and_token_count=counted,
        switch_load_balancing_loss_func=lambda tokens_per_expert, total_num_tokens, **_: (
            tokens_per_expert.sum() / total_num_tokens
        ),
    ) as trial:
        alone = Blank(size=lambda: 1)
        router = trial.instance(
            target(_router.MODULE, _router.CLASS),
            config=Blank(num_moe_experts=1),
            get_aux_loss_coeff=lambda _: 1.0,
            attach_and_log_load_balancing_loss=lambda _, __, loss, *a, **k: shares.append(loss),
            tp_cp_group=alone,
            tp_dp_cp_group=alone,
            global_tokens_per_expert=torch.zeros(1),
            ga_steps=torch.zeros(()),
            topk=1,
        )
        for rows in (3, 1):
            trial.copy(apply)(router, *[torch.ones(rows, 1)] * 3)
    if (found := [*map(float, shares)]) == [1, 2]:
        return faulty("a short micro-batch after a long one has too large a share")
    if found == [1, 1]:
        return fixed("this release takes the share over all the tokens so far")
    return unknown(f"{_METHOD} takes the experts' shares in a way that we do not know")


def _apply_loss(context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any) -> Any:
    if not router.get_aux_loss_coeff(_KIND):
        return wrapped(router, *args, **kwargs)
    before = router.global_tokens_per_expert.double().sum()
    activation = wrapped(router, *args, **kwargs)
    so_far = router.global_tokens_per_expert.double().sum()
    factor = (router.ga_steps * (so_far - before) / so_far.clamp(min=1)).float()
    scale_attached_loss(context, activation, lambda: factor)
    is_uneven = vars(router).setdefault(_FIRST_SIZE, len(activation)) != len(activation)
    if is_uneven or kwargs.get("with_padding_mask"):  # as far as the host can tell
        _router.record(context, router, f"{_KIND} weighted for micro-batches of any size")
    return activation


PATCH = Patch(
    name="global_aux_loss_sizes",
    fault="global_aux_loss takes all micro-batches to have the present one's size",
    trigger="MoE with global_aux_loss, and packed or padded micro-batches",
    symptom=Symptom(("direction",), needs=("global_aux_loss",)),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7213",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(_router.hook(_KIND, _apply_loss),),
)

"""Average the gradients when hybrid Megatron-FSDP shards its optimizer over the instances too.

That mode reduces through a helper buffer, which is built without the factor 1/DP of the buffer that
it stands for. The patch gives it that factor, as megatron-core 0.20 does.
Per-token loss has no such factor.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    is_as_measured,
    target,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

from ._fsdp import hybrid_fsdp_in
from ._fsdp_trial import BUFFERS, REDUCER

_HELPER = "_create_hfsdp_helper_buffer"
_MEASURED_REDUCER = "909cd2bf87"


def _examine() -> Examination:
    if target(BUFFERS, _HELPER) is None or _passes_the_factor_on():
        return fixed("this release builds no buffer without its factor")
    return faulty("the helper buffer is built without the factor")


@trial_of(BUFFERS, _HELPER)
def _passes_the_factor_on(create: Any) -> bool:
    buffer = Blank(gradient_scaling_factor=0.25, bucket_index=Inert(), shard_bucket_index=Inert())
    builders = {"DataParallelBuffer": lambda *_, **given: Blank(**given)}
    with Trial(_HELPER, **builders, _get_dp_buffer_shard_bucket_index=Inert()) as trial:
        return bool(trial.copy(create)(buffer, Inert(), True).gradient_scaling_factor == 0.25)


def _fix_model(context: Context, model: Any) -> None:
    if (fsdp := hybrid_fsdp_in(model)) is None:
        return
    for group in fsdp.param_and_grad_buffer.parameter_groups:
        helper, main = group.hfsdp_helper_gbuf, group.main_grad_buffer
        if helper is None or helper.gradient_scaling_factor == main.gradient_scaling_factor:
            continue
        if not is_as_measured(BUFFERS, REDUCER, _MEASURED_REDUCER):
            context.give_up(f"{REDUCER} is unknown, and may leave the gradients DP times too large")
            return
        helper.gradient_scaling_factor = main.gradient_scaling_factor
        context.changed("averaged over DP under hybrid sharding (was summed)", len(group.params))


PATCH = Patch(
    name="hybrid_fsdp_scale",
    fault="Every gradient is DP times too large",
    trigger="Megatron-FSDP with outer_dp_sharding_strategy optim, without per-token loss",
    symptom=Symptom(("factor",), needs=("FSDP",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.17.0", "0.19.2"),
    modules=(BUFFERS,),
    examine=_examine,
    fix_model=_fix_model,
)

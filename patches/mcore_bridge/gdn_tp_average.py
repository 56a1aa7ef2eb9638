"""Average the replicated parameters of gated delta net's linears over TP, instead of summing.

They were tagged for sequence parallelism when they were built, but run on the whole sequence.
That is the norm fused into `in_proj`, and any bias of `out_proj`.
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
    first_changed,
    fixed,
    require_as_measured,
)

from ._averaging import average_the_summed
from ._gated_delta_net import KEEPING_THE_TAGS, MODULE, REMOVING_THE_TAGS, linears_on_whole_sequence


def _examine() -> Examination:
    if first_changed(MODULE, REMOVING_THE_TAGS) is None:
        return fixed("this release takes the tag off itself")
    require_as_measured(MODULE, KEEPING_THE_TAGS)
    return faulty("the linears run on the whole sequence, and keep their tags")


def _fix_model(context: Context, model: Any) -> None:
    from megatron.core.utils import get_model_config

    config = get_model_config(model)
    if not config.sequence_parallel:
        return
    linears = linears_on_whole_sequence(context, model)
    for name, module in model.named_modules():
        if module in linears and ".lora_" not in name:  # factors have a patch of their own
            average_the_summed(context, "gated delta net", module.parameters(recurse=False), config)


PATCH = Patch(
    name="gdn_tp_average",
    fault="The norm in gated delta net's in_proj gets TP times its gradient",
    trigger="Full fine-tuning of Qwen3.5 or Qwen3-Next with TP > 1 and sequence parallelism",
    symptom=Symptom(("factor",), needs=("SP",), tensors=("*.in_proj.layer_norm_weight",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.2", "1.6.5"),
    modules=(MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)

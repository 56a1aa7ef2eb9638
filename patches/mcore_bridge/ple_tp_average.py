"""Average the PLE layer's replicated gradients over TP, instead of summing them.

Under sequence parallelism the layer gathers the whole sequence, computes on it and scatters the
result. Every rank therefore has the complete gradient, yet the parameters are tagged as partial.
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
    target,
)

from ._averaging import average_the_summed
from ._ple import LAYER, MODULE, runs_on_the_whole_sequence


def _examine() -> Examination:
    if runs_on_the_whole_sequence():
        return faulty("the layer computes on the gathered sequence")
    return fixed("this release computes on each rank's own tokens, so their sum is right")


def _fix_model(context: Context, model: Any) -> None:
    for layer in model.modules():
        gathers = getattr(layer, "pg_collection", True) is not None
        if isinstance(layer, target(MODULE, LAYER)) and gathers:
            base = (p for name, p in layer.named_parameters() if ".lora_" not in name)
            average_the_summed(context, "PLE", base, layer.config)


PATCH = Patch(
    name="ple_tp_average",
    fault="PLE's replicated parameters get TP times their gradient",
    trigger="Qwen4-Exp with TP > 1 and sequence parallelism",
    symptom=Symptom(("factor",), needs=("SP",), tensors=("*.ple.*",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(
        "https://github.com/modelscope/mcore-bridge/issues/233",
        "https://github.com/modelscope/mcore-bridge/issues/234",
    ),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    modules=(MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)

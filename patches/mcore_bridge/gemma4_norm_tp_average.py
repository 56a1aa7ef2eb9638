"""Average the gradient of Gemma 4's `per_layer_projection_norm` over TP, instead of summing it.

The norm is tagged for sequence parallelism like any other. But its input is gathered over TP and
its output scattered, so every rank has the complete gradient.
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
    require_as_measured,
    target,
)

from ._averaging import average_the_summed
from ._gemma4 import MEASURED_FORWARD, MODEL, MODULE

_NORM = "per_layer_projection_norm"


def _examine() -> Examination:
    require_as_measured(MODULE, {f"{MODEL}.__init__": "48cd103126-265332", **MEASURED_FORWARD})
    return faulty(f"{_NORM} runs on gathered input")


def _fix_model(context: Context, model: Any) -> None:
    for owner in model.modules():
        if _NORM in owner._modules and isinstance(owner, target(MODULE, MODEL)):
            average_the_summed(context, _NORM, owner._modules[_NORM].parameters(), owner.config)


PATCH = Patch(
    name="gemma4_norm_tp_average",
    fault="Gemma 4's per_layer_projection_norm gets TP times its gradient",
    trigger="Full fine-tuning of a Gemma 4 with per-layer inputs, with TP > 1 and sequence "
    "parallelism",
    symptom=Symptom(("factor",), needs=("SP",), tensors=("*.per_layer_projection_norm.*",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    modules=(MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)

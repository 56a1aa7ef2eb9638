"""Average the gradient of Gemma 4's `per_layer_projection_norm` over TP, instead of summing it.

The norm is tagged for sequence parallelism like any other. But its input is gathered over TP and
its output scattered, so every rank has the complete gradient.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    mentions,
    target,
)

from ._averaging import average_the_summed

_MODULE, _MODEL = "mcore_bridge.model.mm_gpts.gemma4", "Gemma4TextGPTModel"
_NORM = "per_layer_projection_norm"
_GATHER_THEN_SCATTER = (
    "gather_from_tensor_model_parallel_region",
    "scatter_to_tensor_model_parallel_region",
)


def _probe() -> None:
    if not mentions(target(_MODULE, f"{_MODEL}.forward"), _NORM, *_GATHER_THEN_SCATTER):
        raise Unsupported(f"{_NORM} is not known to run on gathered input")


def _fix_model(context: Context, model: Any) -> None:
    for owner in model.modules():
        if _NORM in owner._modules and isinstance(owner, target(_MODULE, _MODEL)):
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
    modules=(_MODULE,),
    probe=_probe,
    fix_model=_fix_model,
)

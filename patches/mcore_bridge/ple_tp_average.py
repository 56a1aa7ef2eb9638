"""Average the PLE layer's replicated gradients over TP, instead of summing them.

Under sequence parallelism the layer gathers the whole sequence, computes on it and scatters the
result. Every rank therefore has the complete gradient, yet the parameters are tagged as partial.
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

_MODULE, _LAYER = "mcore_bridge.model.modules.ple", "Qwen4ExpTextPLELayer"
_GATHER_THEN_SCATTER = (
    "gather_from_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
)


def _not_needed() -> str | None:
    forward = target(_MODULE, f"{_LAYER}.forward")
    if mentions(forward, *_GATHER_THEN_SCATTER):
        return None
    if mentions(forward, "_forward_windowed", "sp_size"):
        return "this release computes on each rank's own tokens, so their sum is right"
    raise Unsupported(f"{_LAYER}.forward is not known to compute on the gathered sequence")


def _fix_model(context: Context, model: Any) -> None:
    for layer in model.modules():
        gathers = getattr(layer, "pg_collection", True) is not None
        if isinstance(layer, target(_MODULE, _LAYER)) and gathers:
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
    modules=(_MODULE,),
    not_needed=_not_needed,
    fix_model=_fix_model,
)

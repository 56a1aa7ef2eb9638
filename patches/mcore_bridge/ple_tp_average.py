"""Average the PLE layer's replicated gradients over TP, instead of summing them.

Under sequence parallelism the layer gathers the whole sequence, computes on it and scatters the
result. Every rank therefore has the complete gradient, yet the parameters are tagged as partial.
"""

import sys
from typing import Any

from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync, sync_of
from mcore_gradfix.patching import Context, Patch, Releases, Unsupported, mentions

_MODULE, _LAYER = "mcore_bridge.model.modules.ple", "Qwen4ExpTextPLELayer"
_GATHER_THEN_SCATTER = (
    "gather_from_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
)


def _probe() -> None:
    # A layer rewritten to compute on its own shard would need the sum.
    forward = getattr(getattr(sys.modules[_MODULE], _LAYER, None), "forward", None)
    if not mentions(forward, *_GATHER_THEN_SCATTER):
        raise Unsupported(f"{_LAYER}.forward is not known to compute on the gathered sequence")


def _fix_model(context: Context, model: Any) -> None:
    layer_class = getattr(sys.modules[_MODULE], _LAYER)
    for layer in model.modules():
        if not isinstance(layer, layer_class) or not _gathers(layer):
            continue
        summed = [
            parameter
            for name, parameter in layer.named_parameters()
            # Adapters follow their base weight, which is why frozen weights are retagged too.
            if ".lora_" not in name and sync_of(parameter, sequence_parallel=True) is Sync.SUM
        ]
        for parameter in summed:
            set_sync(parameter, Sync.AVERAGE)
        tp = layer.config.tensor_model_parallel_size
        context.changed(
            f"of PLE averaged over TP, not summed (removed x{tp})",
            sum(parameter.requires_grad for parameter in summed),
        )


def _gathers(layer: Any) -> bool:
    config = layer.config
    return bool(
        config.sequence_parallel
        and config.tensor_model_parallel_size > 1
        and getattr(layer, "pg_collection", True) is not None
    )


PATCH = Patch(
    name="ple_tp_average",
    fault="PLE's replicated parameters get TP times their gradient",
    trigger="Qwen4-Exp with TP > 1 and sequence parallelism",
    upstream=(
        "https://github.com/modelscope/mcore-bridge/issues/233",
        "https://github.com/modelscope/mcore-bridge/issues/234",
    ),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    modules=(_MODULE,),
    probe=_probe,
    fix_model=_fix_model,
)

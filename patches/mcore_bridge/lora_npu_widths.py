"""Build LoRA's sharded factor as wide as its base weight, on Ascend.

On an NPU, mcore-bridge takes the base layer's widths to be global, as MindSpeed's are. TENPU's
are already divided by TP, so the factor is divided a second time and the job crashes. Before 1.6.5,
only column-parallel layers are hit.

The result is checked rather than the stack's name: `weight.shape` is local everywhere. A factor
that fits is left exactly as it was built, and one that does not is built again.
"""

from typing import Any, NamedTuple

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    live_instances,
    target,
    unknown,
)

from ._npu import MODULE, NO_NPU, has_npu


class _ShardedFactor(NamedTuple):
    name: str
    dim: int
    """The dimension of the weight that is sharded, in the base and in the factor."""
    width_attribute: str
    """The attribute of the LoRA layer that upstream builds this dimension from."""


_ROW = _ShardedFactor("lora_A", 1, "in_features")
_COLUMN = _ShardedFactor("lora_B", 0, "out_features")


def _examine() -> Examination:
    return unknown("each factor is measured as it is built") if has_npu() else NO_NPU


def _sharded_factor(layer: Any) -> tuple[_ShardedFactor, int] | None:
    """The factor that can come out too narrow, and the width that it should have."""
    weight = getattr(layer.get_base_layer(), "weight", None)
    if layer.tp_size == 1 or layer.is_grouped or weight is None:
        return None
    factor = _ROW if layer.is_parallel_a else _COLUMN
    return factor, weight.shape[factor.dim]


def _width(layer: Any, factor: _ShardedFactor, adapter: str) -> int:
    return int(getattr(layer, factor.name)[adapter].weight.shape[factor.dim])


def _update_layer(
    context: Context, wrapped: Any, layer: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    if (found := _sharded_factor(layer)) is None:
        wrapped(layer, adapter_name, *args, **kwargs)
        return
    factor, needed = found
    reported, tp = getattr(layer, factor.width_attribute), layer.tp_size
    try:
        wrapped(layer, adapter_name, *args, **kwargs)
    except (AssertionError, ValueError):
        if reported != needed or needed % tp == 0:
            raise
        corrected, removed = needed * tp, f"/{tp}"  # the second division did not come out even
    else:
        built = _width(layer, factor, adapter_name)
        if built == needed:
            return
        corrected = reported * needed // built
        removed = f"/{needed // built}" if built < needed else f"x{built // needed}"

    setattr(layer, factor.width_attribute, corrected)
    try:
        wrapped(layer, adapter_name, *args, **kwargs)
    finally:
        setattr(layer, factor.width_attribute, reported)
    if (built := _width(layer, factor, adapter_name)) == needed:
        context.changed(f"of {factor.name} built as wide as the base (removed {removed})", 1)
    else:
        context.stop(f"could not make {factor.name} {needed} wide like its base: it is {built}")


def _catch_up(context: Context) -> None:
    misfits = 0
    for layer in live_instances(target(MODULE, "LoraParallelLinear")):
        if found := _sharded_factor(layer):
            factor, needed = found
            misfits += sum(_width(layer, factor, adapter) != needed for adapter in layer.lora_A)
    if misfits:
        context.too_late(f"{misfits} LoRA factors have the wrong width", "the adapter is added")


PATCH = Patch(
    name="lora_npu_widths",
    fault="Row lora_A and column lora_B are divided by TP twice: GEMM not possible",
    trigger="LoRA with TP > 1 on an Ascend NPU with TENPU's linear layers",
    harm=Harm.CRASH,
    upstream=(
        "https://github.com/modelscope/mcore-bridge/issues/255",
        "https://github.com/modelscope/mcore-bridge/issues/189",
    ),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    idempotent=True,
    examine=_examine,
    hooks=(
        Hook(MODULE, "LoraParallelLinear.update_layer", _update_layer, takes=("adapter_name",)),
    ),
    catch_up=_catch_up,
)

"""Turn `gradient_accumulation_fusion` off for the layers in which Megatron-FSDP would lose a part.

Under Megatron-FSDP the fused kernel overwrites a weight's gradient, where it otherwise adds to it.
That is right only for a weight that is used once, and whose gradient is reduced after each
micro-batch. So an embedding that is tied to the output layer gets that layer's gradient alone, an
output layer that MTP shares gets one depth's, and without sharded gradients a step keeps only its
last micro-batch. Fusion is on by default. Other layers keep it.
"""

from collections.abc import Iterator
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    parameter_names,
    target,
)

from ._fsdp import MODULE, is_megatron_fsdp
from ._fsdp_trial import BUFFERS

_BUFFER_OF = "GradReducePipeline.get_fsdp_buffer"
_SWITCHES = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")
"""Of Megatron's own linear layers, and of Transformer Engine's."""


def _probe() -> None:
    if "bucket_id" not in parameter_names(target(BUFFERS, _BUFFER_OF)):
        raise Unsupported(f"{_BUFFER_OF} does not take a bucket_id")


def _fix_model(context: Context, model: Any) -> None:
    if not is_megatron_fsdp(model):
        return
    for layer in {*_used_again(model), *_accumulating_locally(model.module)}:
        for switch in filter(vars(layer).get, _SWITCHES):
            setattr(layer, switch, False)
            context.changed("given the sum of their gradients (was one part)", 1)


def _used_again(model: Any) -> Iterator[Any]:
    """In one micro-batch."""
    depths = getattr(model.config, "mtp_num_layers", None) or 0
    for module in model.modules():
        parts = module._modules
        is_tied = vars(module).get("share_embeddings_and_output_weights") and "embedding" in parts
        if parts.get("output_layer") and (is_tied or depths):
            yield from module.output_layer.modules()
        if (
            parts.get("mtp")
            and depths > 1
            and getattr(model.config, "mtp_use_repeated_layer", False)
        ):
            yield from module.mtp.modules()


def _accumulating_locally(fsdp: Any) -> Iterator[Any]:
    buffers = fsdp.param_and_grad_buffer
    names = {
        buffers.param_to_name[parameter].rpartition(".")[0]
        for number, group in enumerate(buffers.parameter_groups)
        if (own := fsdp.grad_reduce_pipeline.get_fsdp_buffer(number))
        and not own.is_data_distributed
        for parameter in group.params
    }
    return map(fsdp.module.get_submodule, names)


PATCH = Patch(
    name="fsdp_fused_wgrad",
    fault="A tied or shared weight gets one part of its gradient, or a step one micro-batch",
    trigger="Megatron-FSDP with gradient_accumulation_fusion, and with tied embeddings, MTP, or "
    "the strategy optim or no_shard",
    symptom=Symptom(("direction",), needs=("FSDP",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    modules=(MODULE,),
    probe=_probe,
    idempotent=True,
    fix_model=_fix_model,
)

"""Keep a layer's buffers when Megatron-FSDP gives memory to weights that were built without any.

It allocates all of a layer's tensors anew, and then initialises only the weights. So a router's
bias and token counts, which were zero, start as whatever that memory held.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases

from ._fsdp import INIT_BUFFERS, MODULE


def _init_buffers(context: Context, wrapped: Any, fsdp: Any, *args: Any, **kwargs: Any) -> Any:
    before = [
        (layer, name, buffer)
        for layer in fsdp.module.modules()
        if any(each.is_meta for each in layer.parameters(recurse=False))
        for name, buffer in layer.named_buffers(recurse=False)
        if not buffer.is_meta
    ]
    result = wrapped(fsdp, *args, **kwargs)
    for layer, name, buffer in before:
        if (new := getattr(layer, name)) is not buffer and not new.to(buffer).equal(buffer):
            new.copy_(buffer)
            context.note("kept the buffers of layers on the meta device (were unset)", log=True)
    return result


PATCH = Patch(
    name="fsdp_meta_buffers",
    fault="A router's bias and token counts start from memory that was never set",
    trigger="Megatron-FSDP with init_model_with_meta_device, and with an expert bias or "
    "global_aux_loss, in a run that loads no checkpoint",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    idempotent=True,
    hooks=(Hook(MODULE, INIT_BUFFERS, _init_buffers, takes=("self",)),),
)

"""Send back the gradient of embeddings that multi-token prediction shifts across CP ranks.

A multimodal model shifts its embedded input by one token, where a text model shifts token ids.
The token at the start of each chunk goes to another rank by a plain send, which autograd does not
see, so its gradient is lost.

Reversing a sequence leaves each CP rank with its own tokens, reversed. So the backward pass, a
shift the other way, is upstream's own shift between two local reversals.
"""

import functools
from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments


def _roll(context: Context, wrapped: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.requires_grad:
        return wrapped(tensor, *args, **kwargs)
    given = arguments(wrapped, tensor, *args, **kwargs)
    group, packing = given.get("cp_group"), given.get("packed_seq_params")
    if group is None or group.size() == 1:
        return wrapped(tensor, *args, **kwargs)
    if given.get("dims", -1) != -1 or getattr(packing, "cp_partition_mode", None) == "contiguous":
        context.warn("MTP shifts embeddings in an unknown way, which may lose part of a gradient")
        return wrapped(tensor, *args, **kwargs)

    def shift(values: Any) -> Any:
        return wrapped(values, *args, **kwargs)[0]

    def shift_back(grad: Any) -> Any:
        order = _reversed_order(grad, packing, group.size())
        return shift(grad[..., order])[..., order]

    context.note("sent the gradient of MTP's shifted embeddings across CP (was lost)", log=True)
    shifted = _with_backward().apply(tensor, shift, shift_back)
    return shifted, shifted.sum()


def _reversed_order(tensor: Any, packing: Any, ranks: int) -> Any:
    """The positions that reverse each sequence's local tokens, without a copy to the host."""
    import torch

    positions = torch.arange(tensor.shape[-1], device=tensor.device)
    if packing is None:
        return positions.flip(0)
    bounds = packing.cu_seqlens_q.long() // ranks
    end = torch.bucketize(positions, bounds, right=True).clamp(max=len(bounds) - 1)
    return torch.where(
        positions < bounds[-1], bounds[end - 1] + bounds[end] - 1 - positions, positions
    )


@functools.cache
def _with_backward() -> Any:
    import torch

    class WithBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Any, run: Callable[[Any], Any], backward: Any) -> Any:
            ctx.run_backward = backward
            return run(tensor)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, None, None]:
            return ctx.run_backward(*grads), None, None

    return WithBackward


PATCH = Patch(
    name="mtp_cp_embedding_grad",
    fault="Embeddings that MTP shifts to another CP rank lose their gradient",
    trigger="Multi-token prediction with CP > 1 in a multimodal model",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    hooks=(Hook("mcore_bridge.model.modules.mtp_layer", "roll_tensor", _roll),),
)

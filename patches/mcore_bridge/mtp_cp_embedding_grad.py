"""Send back the gradient of embeddings that multi-token prediction shifts across CP ranks.

A multimodal model shifts its embedded input by one token, where a text model shifts token ids.
The token at the start of each chunk goes to another rank by a plain send, which autograd does not
see, so its gradient is lost.

Reversing a sequence leaves each CP rank with its own tokens, reversed. So the backward pass, a
shift the other way, is upstream's own shift between two local reversals. Upstream makes one
exchange for each packed sequence, so here the ends of all of them travel as one unpacked batch.
"""

from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom, arguments
from mcore_gradfix.patching.autograd import with_backward

from . import _mtp


def _roll(context: Context, wrapped: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.requires_grad:
        return wrapped(tensor, *args, **kwargs)
    given = arguments(wrapped, tensor, *args, **kwargs)
    group, packing = given.get("cp_group"), given.get("packed_seq_params")
    if group is None or group.size() == 1:
        return wrapped(tensor, *args, **kwargs)
    is_by_one_token = given.get("shifts", -1) == given.get("dims", -1) == -1
    if not is_by_one_token or getattr(packing, "cp_partition_mode", None) == "contiguous":
        context.give_up(
            "MTP shifts embeddings in an unknown way, which may lose part of a gradient"
        )
        return wrapped(tensor, *args, **kwargs)

    def shift(values: Any) -> Any:
        return wrapped(values, *args, **kwargs)[0]

    def shift_rows_back(grad: Any) -> Any:
        return wrapped(grad.flip(-1), cp_group=group)[0].flip(-1)

    def shift_back(grad: Any) -> Any:
        if packing is None:
            return shift_rows_back(grad)
        return _shift_packed_back(grad, packing.cu_seqlens_q // group.size(), shift_rows_back)

    context.note("sent the gradient of MTP's shifted embeddings across CP (was lost)", log=True)
    shifted = with_backward(tensor, shift, shift_back)
    return shifted, shifted.sum()


def _shift_packed_back(grad: Any, bounds: Any, shift_rows_back: Callable[[Any], Any]) -> Any:
    """`bounds` are those of this rank's sequences, and are never copied to the host."""
    import torch

    starts, ends = bounds[:-1].long(), bounds[1:].long()
    chunk_ends = torch.stack([(starts + ends) // 2, ends], -1)
    arrived = shift_rows_back(grad[..., chunk_ends - 1]).flatten(-2)

    chunk_bounds = torch.cat([starts[:1], chunk_ends.flatten()])
    positions = torch.arange(grad.shape[-1], device=grad.device)
    chunk = torch.bucketize(positions, chunk_bounds, right=True) - 1
    source = torch.where(positions == chunk_bounds[chunk], len(positions) + chunk, positions - 1)
    source = torch.where(positions < ends[-1], source, positions)  # padding is not shifted
    return torch.cat([grad, arrived], -1)[..., source]


PATCH = Patch(
    name="mtp_cp_embedding_grad",
    fault="Embeddings that MTP shifts to another CP rank lose their gradient",
    trigger="Multi-token prediction with CP > 1 in a multimodal model",
    symptom=Symptom(("direction",), needs=("CP", "MTP"), tensors=("*word_embeddings.*",)),
    harm=Harm.SMALL_PART_LOST,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    modules=(_mtp.PACKAGE,),
    probe=_mtp.probe,
    hooks=tuple(
        Hook(module, name, _roll, optional=True, takes=("tensor", "cp_group", "packed_seq_params"))
        for module, name in ((_mtp.OLD, "roll_tensor"), (_mtp.NEW, "_upstream_roll_tensor"))
    ),
)

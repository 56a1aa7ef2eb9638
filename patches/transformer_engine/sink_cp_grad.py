"""Count the gradient of learnable attention sinks once under all-to-all context parallelism.

Each CP rank computes the gradient of its own heads' sinks, and Transformer Engine gathers them, so
every rank has the whole. Megatron then adds the CP ranks' gradients, like any parameter's. Each
rank keeps only its own heads here.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    defined,
    faulty,
    fixed,
    parameter_names,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention"
_MODULE = f"{_ATTENTION}.context_parallel"
_EXCHANGE = "flash_attn_a2a_communicate_softmax_offset"


def _examine() -> Examination:
    if target(_MODULE, _EXCHANGE) is None:
        init = defined(f"{_ATTENTION}.dot_product_attention", "DotProductAttention.__init__")
        if not {"softmax_type", "kwargs"} & {*parameter_names(init)}:
            return fixed("this release has no attention sinks")
    returned = _returned_to_the_first_rank()
    if returned == [1, 2]:
        return faulty("each rank gets the gradient of every head's sink")
    if returned in ([1, 0], [0.5, 1]):
        return fixed("in this release the ranks' gradients add up to the right one")
    return unknown(f"{_EXCHANGE} returns a gradient that we do not know")


@trial_of(_MODULE, _EXCHANGE)
def _returned_to_the_first_rank(exchange: Any) -> list[float]:
    """Two ranks have one head each, with gradients of 1 and 2."""
    import torch

    def gather(whole: Any, own: Any, **_: Any) -> None:
        whole.view(-1).copy_(torch.cat([own.view(-1), 2 * own.view(-1)]))

    collectives = {"all_gather_into_tensor": gather, "get_rank": lambda *_, **__: 0}
    with Trial(_EXCHANGE, collectives, get_distributed_rank=lambda _: 0) as trial:
        group = Blank(rank=lambda: 0, size=lambda: 2)
        whole = trial.copy(exchange)(torch.ones(1, 1, 1, 1), 1, 2, group, Inert(), False)
        return [*whole.flatten().tolist()]


def _exchange(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    whole = wrapped(*args, **kwargs)
    given = arguments(wrapped, *args, **kwargs)
    # The same function gathers each head's largest logit, which is a vector.
    if whole is None or given["before_attn"] or whole.dim() == 1:
        return whole
    for rank, heads in enumerate(whole.chunk(given["cp_size"], given["h_dim"])):
        if rank != given["cp_group"].rank():
            heads.zero_()
    context.note("counted the gradient of attention sinks once (was once per CP rank)", log=True)
    return whole


PATCH = Patch(
    name="sink_cp_grad",
    fault="Learnable attention sinks get CP times their gradient",
    trigger="GPT-OSS with CP > 1",
    symptom=Symptom(("factor",), needs=("CP",), tensors=("*.softmax_offset",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(),
    package="transformer-engine",
    affected=Releases("2.8.0", "2.21.0"),
    modules=("megatron.core.extensions.transformer_engine",),  # others may expect the whole
    examine=_examine,
    hooks=(
        Hook(_MODULE, _EXCHANGE, _exchange, takes=("h_dim", "cp_size", "cp_group", "before_attn")),
    ),
    found_by_feature=True,  # MindSpeed makes up a package of this name
)

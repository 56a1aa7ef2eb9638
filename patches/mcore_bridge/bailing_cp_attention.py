"""Run Bailing's linear attention on whole sequences under context parallelism.

The layer knows nothing of CP: it runs its recurrence over one rank's two chunks as if they were
the sequence. Here each rank gathers the sequence, runs the recurrence, and keeps its own tokens.

So CP saves no memory in this layer. The patch is tested only with LoRA, because full fine-tuning of
this layer crashes on Transformer Engine 2.17.
"""

import contextvars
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
    call_with,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

from . import _zigzag

_MODULE, _CLASS = "mcore_bridge.model.gpts.bailing_hybrid", "LinearAttention"
_CORE = f"{_CLASS}._forward_core_attention"
_INPUTS = ("query", "key", "value")

_own_tokens: contextvars.ContextVar[int | None] = contextvars.ContextVar("tokens", default=None)


@trial_of(_MODULE, _CORE)
def _examine(core: Any) -> Examination:
    """Tried on two ranks with four tokens each."""
    import torch

    lengths = []

    def kernel(q: Any, **_: Any) -> tuple[Any, None]:
        lengths.append(q.shape[1])
        return q.contiguous(), None

    def gather(part: Any, *_: Any, **__: Any) -> Any:
        return torch.cat([part, part])

    with Trial(
        _CORE,
        fused_recurrent_simple_gla=kernel,
        gather_from_sequence_parallel_region=gather,
        reconstruct_tensor_cp=gather,
        split_cp_inputs=lambda whole, *_, **__: whole,
        nvtx_range_push=Inert(),
        nvtx_range_pop=Inert(),
    ) as trial:
        layer = trial.instance(
            target(_MODULE, _CLASS),
            config=Blank(context_parallel_size=2),
            pg_collection=Blank(cp=Blank(size=lambda: 2, rank=lambda: 0)),
            slope=torch.ones(1),
            num_attention_heads_per_partition=1,
        )
        trial.copy(core)(layer, *torch.ones(3, 4, 1, 1, 1), None)
        (length,) = lengths
    if length == 8:
        return fixed("this release gathers the sequence for its linear attention")
    if length == 4:
        return faulty("the recurrence gets one CP rank's tokens")
    return unknown(f"{_CORE} cuts the sequence in a way that we do not know")


def _forward(_: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A release may gather the sequence before it comes to the recurrence."""
    config, tokens = layer.config, len(arguments(wrapped, layer, *args, **kwargs)["hidden_states"])
    token = _own_tokens.set(
        tokens * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    )
    try:
        return wrapped(layer, *args, **kwargs)
    finally:
        _own_tokens.reset(token)


def _attend(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, layer, *args, **kwargs)
    query = given["query"]
    if layer.config.context_parallel_size == 1 or len(query) > (_own_tokens.get() or len(query)):
        return wrapped(layer, *args, **kwargs)
    if getattr(layer.config, "cp_partition_mode", "zigzag") != "zigzag":
        context.stop("linear attention sees only this CP rank's tokens. Use the zigzag partition")
        return wrapped(layer, *args, **kwargs)

    group = layer.pg_collection.cp
    order = _zigzag.places(len(query), group.size(), given.get("cu_seqlens"), query.device)
    whole = {name: _zigzag.gathered(given[name], order, group) for name in _INPUTS}
    context.note("ran linear attention on whole sequences (was one CP rank's tokens)", log=True)
    return call_with(wrapped, whole, layer, *args, **kwargs).index_select(0, order[group.rank()])


PATCH = Patch(
    name="bailing_cp_attention",
    fault="Linear attention sees only its own CP rank's tokens",
    trigger="Bailing hybrid models with CP > 1",
    symptom=Symptom(("direction",), needs=("CP", "bailing_hybrid")),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    examine=_examine,
    hooks=(
        Hook(_MODULE, f"{_CLASS}.forward", _forward, takes=("hidden_states",)),
        Hook(_MODULE, _CORE, _attend, takes=(*_INPUTS, "cu_seqlens")),
    ),
)

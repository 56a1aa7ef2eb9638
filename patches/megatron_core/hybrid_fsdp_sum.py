"""Sum the gradients of hybrid Megatron-FSDP over its instances, also without `overlap_grad_reduce`.

Hybrid sharding has several instances of the model, each sharded over its own ranks. Megatron-FSDP
sums over them in the last micro-batch, which it learns of from its `no_sync`. Megatron-LM gives the
schedule that only with `--overlap-grad-reduce`. Without the flag, each instance trains on its own
samples, and a checkpoint keeps one of them. The patch sets what the flag would.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    overridden,
)

from . import _schedule
from ._fsdp import hybrid_fsdp_in

_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")


def _forward_backward(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    model = kwargs["model"] if "model" in kwargs else arguments(wrapped, *args, **kwargs)["model"]
    chunks = model if isinstance(model, list) else [model]
    fsdp = hybrid_fsdp_in(chunks[0])
    if fsdp is None or fsdp.model_auto_sync or chunks[0].config.no_sync_func is not None:
        return wrapped(*args, **kwargs)
    for chunk in chunks:
        chunk.module.ddp_config.overlap_grad_reduce = True  # its other reduction has one level
        what = "summed over the instances of hybrid sharding (was never)"
        context.changed_in(chunk, what, chunk.parameters())
    contexts = [chunk.no_sync for chunk in chunks]
    with overridden(chunks[0].config, "no_sync_func", contexts if len(chunks) > 1 else contexts[0]):
        return wrapped(*args, **kwargs)


PATCH = Patch(
    name="hybrid_fsdp_sum",
    fault="Gradients are never summed over the instances of hybrid sharding, which drift apart",
    trigger="Megatron-FSDP with num_distributed_optimizer_instances > 1, without "
    "overlap_grad_reduce",
    symptom=Symptom(("replicas", "direction"), needs=("FSDP",)),
    harm=Harm.DRIFT,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    idempotent=True,
    hooks=tuple(
        Hook(_schedule.MODULE, f"forward_backward_{name}", _forward_backward, takes=("model",))
        for name in _SCHEDULES
    ),
)

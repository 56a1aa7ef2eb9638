"""Smooth labels over the whole vocabulary, not over a TP rank's shard of it.

Upstream's loss is taken without smoothing, and smoothed here, with one more all-reduce of a number
for each token. Its own backward pass is right once it is told the vocabulary's whole size.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments, call_with

# It moved in 0.21.
_MODULES = ("megatron.core.tensor_parallel.cross_entropy", "megatron.core.ops.loss.cross_entropy")
_FORWARD = "_VocabParallelCrossEntropy.forward"


def _forward(context: Context, wrapped: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, ctx, *args, **kwargs)
    if not 0 < (share := given.get("label_smoothing", 0)) < 1:
        return wrapped(ctx, *args, **kwargs)
    import torch
    from megatron.core import parallel_state

    group = given.get("tp_group") or parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return wrapped(ctx, *args, **kwargs)
    loss = call_with(wrapped, {"label_smoothing": 0.0}, ctx, *args, **kwargs)
    softmax = ctx.to_save[0]
    ctx.label_smoothing, ctx.vocab_size = share, softmax.shape[-1] * group.size()
    log_probs = softmax.log().sum(-1)
    torch.distributed.all_reduce(log_probs, group=group)
    context.note("smoothed labels over the whole vocabulary (was one rank's shard)", log=True)
    for_each_other = share / (ctx.vocab_size - 1)
    return (1 - share - for_each_other) * loss - for_each_other * log_probs


PATCH = Patch(
    name="label_smoothing_vocab",
    fault="Label smoothing averages over one TP rank's part of the vocabulary",
    trigger="vocab_parallel_cross_entropy with label smoothing and TP > 1",
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/737",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    modules=("megatron.core.tensor_parallel",),
    hooks=tuple(
        Hook(module, _FORWARD, _forward, optional=True, takes=("ctx", "label_smoothing"))
        for module in _MODULES
    ),
)

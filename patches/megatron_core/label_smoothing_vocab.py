"""Smooth labels over the whole vocabulary, not over a TP rank's shard of it.

Upstream's loss is taken without smoothing, and smoothed here, with one more all-reduce of a number
for each token. Its own backward pass is right once it is told the vocabulary's whole size.
"""

import functools
import math
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    call_with,
    defined,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial

# It moved in 0.21.
_MODULES = ("megatron.core.tensor_parallel.cross_entropy", "megatron.core.ops.loss.cross_entropy")
_FORWARD, _BACKWARD = (f"_VocabParallelCrossEntropy.{name}" for name in ("forward", "backward"))


def _examine() -> Examination:
    module = _MODULES[1] if target(_MODULES[1], _FORWARD) else _MODULES[0]
    return _tried(defined(module, _FORWARD), defined(module, _BACKWARD))


@functools.cache
def _tried(forward: Any, backward: Any) -> Examination:
    """Two ranks have two words each, with probabilities of 3/8 and 1/8. The first is the label."""
    import torch

    def all_reduce(tensor: Any, op: Any = torch.distributed.ReduceOp.SUM, **_: Any) -> None:
        tensor.mul_(2 if op == torch.distributed.ReduceOp.SUM else 1)

    group, ctx, share = Blank(size=lambda: 2, rank=lambda: 0), Blank(), 0.3
    ctx.save_for_backward = lambda *saved: setattr(ctx, "saved_tensors", saved)
    with Trial(
        _FORWARD,
        {"all_reduce": all_reduce},
        get_tensor_model_parallel_group=lambda: group,
        get_tensor_model_parallel_world_size=group.size,
        get_tensor_model_parallel_rank=group.rank,
        get_pg_size=lambda _: 2,
        get_pg_rank=lambda _: 0,
        is_batch_invariant_mode_enabled=lambda: False,
    ) as trial:
        logits = torch.tensor([[math.log(3), 0]], dtype=torch.float32)
        trial.copy(forward)(ctx, logits, torch.tensor([0]), share)
        grad = trial.copy(backward)(ctx, torch.ones(1))[0]
        other_words = round(share / (1 / 8 - float(grad[0, 1])), 3)
    if other_words == 1:
        return faulty("it smooths over one rank's words")
    if other_words == 3:
        return fixed("this release smooths over the whole vocabulary")
    return unknown(f"{_FORWARD} smooths labels in a way that we do not know")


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
    examine=_examine,
    hooks=tuple(
        Hook(module, _FORWARD, _forward, optional=True, takes=("ctx", "label_smoothing"))
        for module in _MODULES
    ),
)

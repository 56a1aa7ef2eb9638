"""Give the log-softmax over TP shards of the vocabulary the gradient of the whole one.

It sums the exponentials with an all-reduce that autograd does not see, so each rank misses what the
other ranks' tokens send back through that sum. The patch keeps the value, and replaces the
backward pass with the whole one. It acts only if the graph has no backward of upstream's own.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom
from mcore_gradfix.patching.autograd import with_backward


def _log_softmax(context: Context, wrapped: Any, logits: Any) -> Any:
    import torch
    from megatron.core import parallel_state

    log_probs, group = wrapped(logits), parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1 or not log_probs.requires_grad or _can_communicate(log_probs, logits):
        return log_probs
    value = log_probs.detach()

    def backward(grad: Any) -> Any:
        total = grad.sum(-1, keepdim=True)
        torch.distributed.all_reduce(total, group=group)
        return torch.addcmul(grad, value.exp(), total, value=-1)

    context.note("summed the log-softmax's gradient over TP (was one rank's part)", log=True)
    return with_backward(logits, lambda _: value.detach(), backward)


def _can_communicate(output: Any, start: Any) -> bool:
    """Whether the graph between them has more than torch's own arithmetic."""
    from torch.autograd.function import BackwardCFunction

    pending = [output.grad_fn]
    for node in pending:
        if isinstance(node, BackwardCFunction):
            return True
        pending += (
            before for before, _ in node.next_functions if before not in (None, start.grad_fn)
        )
    return False


def _hook(module: str, optional: bool) -> Hook:
    name = f"swift.megatron.trainers.{module}"
    return Hook(name, "vocab_parallel_log_softmax", _log_softmax, optional, takes=("logits",))


PATCH = Patch(
    name="log_softmax_tp_grad",
    fault="The log-softmax's gradient lacks the part that comes from other TP ranks",
    trigger="GRPO and GKD with TP > 1",
    symptom=Symptom(("direction",), needs=("TP",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(
        "https://github.com/modelscope/ms-swift/issues/9778",
        "https://github.com/modelscope/ms-swift/issues/9947",
    ),
    package="ms-swift",
    affected=Releases("4.0.0", "4.5.2"),
    idempotent=True,
    found_by_feature=True,
    hooks=(_hook("vocab_parallel_utils", optional=False), _hook("gkd_trainer", optional=True)),
)

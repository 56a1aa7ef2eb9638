"""Give InfoNCE the labels of all DP ranks' samples, and its whole gradient.

The loss gathers every DP rank's embeddings, so that each sample has more negatives. But it cuts
them into samples by this rank's labels alone. So only the first rank's queries are trained, and the
other ranks' samples become negatives. DDP then averages gradients that had to be summed.

The patch adds a small all-gather to each micro-batch. It acts only under Megatron, because
`swift sft` does gather the labels. The scale of that command's gradient is not tested.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command on two ranks, with
`--task_type embedding --loss_type infonce`.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    arguments,
    call_with,
    defined,
    mentions,
)

_MODULE, _LOSS = "swift.loss.embedding", "InfonceLoss.__call__"
_SPLIT = "_parse_multi_negative_sentences"


@dataclass
class _OwnBatch:
    sentences: int
    labels: int
    ranks: int = 1


# The metrics split samples too, and gather nothing.
_own_batch: ContextVar[_OwnBatch | None] = ContextVar("own_batch", default=None)


def _not_needed() -> str | None:
    loss = defined(_MODULE, _LOSS)
    if mentions(loss, "all_labels", "gradient_scale"):
        return "this release gathers the labels, and scales the gradient"
    if not mentions(loss, "get_data_parallel_group", "all_gather", "detach", _SPLIT):
        raise Unsupported(f"{_LOSS} is not known to gather embeddings without their labels")
    return None


def _loss(context: Context, wrapped: Any, criterion: Any, *args: Any, **kwargs: Any) -> Any:
    if not criterion.is_megatron:
        return wrapped(criterion, *args, **kwargs)
    given = arguments(wrapped, criterion, *args, **kwargs)
    own = _OwnBatch(len(given["outputs"]["last_hidden_state"]), len(given["labels"]))
    token = _own_batch.set(own)
    try:
        loss = wrapped(criterion, *args, **kwargs)
    finally:
        _own_batch.reset(token)
    is_averaged = not criterion.args.calculate_per_token_loss
    if own.ranks > 1 and is_averaged and loss.requires_grad:
        loss.register_hook(lambda grad: grad * own.ranks)
    return loss


def _split(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    own, given = _own_batch.get(), arguments(wrapped, *args, **kwargs)
    if own is None or len(given["sentences"]) == own.sentences:
        return wrapped(*args, **kwargs)
    if len(given["labels"]) != own.labels:
        context.warn("InfoNCE's labels were gathered already, so its gradient may still be /DP")
        return wrapped(*args, **kwargs)
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group()
    own.ranks = group.size()
    context.note("split InfoNCE's samples by all DP ranks' labels (was this rank's)", log=True)
    labels = _of_all_ranks(given["labels"], len(given["sentences"]), group)
    return call_with(wrapped, {"labels": labels}, *args, **kwargs)


def _of_all_ranks(labels: Any, length: int, group: Any) -> Any:
    """Padded with zeros, which only run the last sample's slice past the end.

    Ranks have different numbers of labels, and reading those would make the host wait.
    """
    import torch

    own = labels.new_zeros(length + 1, dtype=torch.long)
    own[: len(labels)] = labels != 0
    own[-1] = len(labels)
    parts = [torch.empty_like(own) for _ in range(group.size())]
    torch.distributed.all_gather(parts, own, group=group)
    padded, counts = torch.stack(parts).split((length, 1), 1)
    places = counts.cumsum(0) - counts + torch.arange(length, device=own.device)
    return own.new_zeros(2 * length).index_add_(0, places.flatten(), padded.flatten())[:length]


PATCH = Patch(
    name="infonce_dp_batch",
    fault="InfoNCE trains only the first DP rank's queries, and divides its gradient by DP",
    trigger="megatron sft of an embedding model with InfoNCE and DP > 1",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="ms-swift",
    affected=Releases("4.0.0", "4.5.3"),
    found_by_feature=True,
    not_needed=_not_needed,
    hooks=(
        Hook(_MODULE, _LOSS, _loss, takes=("outputs", "labels")),
        Hook(_MODULE, _SPLIT, _split, takes=("sentences", "labels")),
    ),
)

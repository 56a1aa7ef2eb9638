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
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    call_with,
    faulty,
    fixed,
    is_as_measured,
    target,
    unknown,
)
from mcore_gradfix.patching.examination import Answer
from mcore_gradfix.patching.trial import Blank, trial_of

from ._ranks import OnFirstRank

_MODULE, _LOSS = "swift.loss.embedding", "InfonceLoss.__call__"
_TRAINER, _CALLER = (
    "swift.megatron.trainers.embedding_trainer",
    "MegatronEmbeddingTrainer.loss_func",
)
_MEASURED_CALLERS = ("e49210bd81", "24a5fd34b3", "320a1283b9-90817d")
_SPLIT = "_parse_multi_negative_sentences"


@dataclass
class _OwnBatch:
    sentences: int
    ranks: int = 1


# The metrics split samples too, and gather nothing.
_own_batch: ContextVar[_OwnBatch | None] = ContextVar("own_batch", default=None)


def _examine() -> Examination:
    found = _tried()
    if found.answer is Answer.FAULTY and not is_as_measured(_TRAINER, _CALLER, *_MEASURED_CALLERS):
        return unknown(f"{_CALLER} is not the code in which the fault was measured")
    return found


@trial_of(_MODULE, _LOSS)
def _tried(loss: Any) -> Examination:
    """Each of two ranks has a query, a positive and a negative, against one rank with all six."""
    found = _gradient(loss, ranks=2, samples=1, labelled=1)
    if found.allclose(2 * _gradient(loss, ranks=1, samples=2, labelled=2)):
        return fixed("this release trains all DP ranks' queries, with their whole gradient")
    if found.allclose(_gradient(loss, ranks=1, samples=2, labelled=1)):
        return faulty("all DP ranks' embeddings are split by one rank's labels")
    return unknown(f"{_LOSS} depends on DP in a way that we do not know")


def _gradient(loss: Any, ranks: int, samples: int, labelled: int) -> Any:
    """Of the first sample's embeddings."""
    import torch

    defaults: dict[str, Any] = {"os": Blank(environ={}), "sequence_parallel": Blank()}
    with OnFirstRank(_LOSS, dp=ranks, total=ranks, **defaults) as trial:
        sample = torch.tensor([[3, 1], [1, 2], [2, -1]], dtype=torch.float64) / 8
        sentences = torch.cat([sample, sample.flip(1)][:samples]).requires_grad_()
        criterion = trial.instance(target(_MODULE, "InfonceLoss"), is_megatron=True, args=Blank())
        labels = torch.tensor([1.0, 0.0] * labelled)
        value = trial.copy(loss)(criterion, {"last_hidden_state": sentences}, labels)
        return torch.autograd.grad(value, sentences)[0][: len(sample)]


def _loss(context: Context, wrapped: Any, criterion: Any, *args: Any, **kwargs: Any) -> Any:
    if not criterion.is_megatron:
        return wrapped(criterion, *args, **kwargs)
    given = arguments(wrapped, criterion, *args, **kwargs)
    own = _OwnBatch(len(given["outputs"]["last_hidden_state"]))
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
    modules=(_TRAINER,),
    examine=_examine,
    hooks=(
        Hook(_MODULE, _LOSS, _loss, takes=("outputs", "labels")),
        Hook(_MODULE, _SPLIT, _split, takes=("sentences", "labels")),
    ),
)

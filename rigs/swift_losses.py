"""ms-swift's losses on TP shards of the logits, against the same on whole ones."""

import importlib
from typing import Any

import torch
from torch import Tensor

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import Patches, Run

from .steps import compared, drawn, own_shard

TOKENS = 6
_LABELS = torch.arange(TOKENS)[None]
_SHARDED = "swift.megatron.trainers.vocab_parallel_utils"


def _against_whole(loss: Any, vocabulary: int, layout: Layout, patches: Patches) -> Run:
    def gradient(cut: Any) -> dict[str, Tensor]:
        logits = cut(drawn(1, TOKENS, vocabulary)).requires_grad_()
        return {"logits": torch.autograd.grad(loss(logits.clone(), cut), logits)[0]}

    return compared(lambda: gradient(own_shard), lambda: gradient(torch.clone), layout, patches)


def gkd(layout: Layout, patches: Patches, student: int, teacher: int) -> Run:
    def loss(logits: Tensor, cut: Any) -> Any:
        losses, sharded = map(importlib.import_module, ("swift.rlhf_trainers.gkd_loss", _SHARDED))
        taught = losses.TeacherOutput(full_logits=cut(drawn(1, TOKENS, teacher)), labels=_LABELS)
        functions = {
            "log_softmax_fn": sharded.vocab_parallel_log_softmax,
            "kl_div_fn": sharded.vocab_parallel_kl_div,
        }
        return losses.gkd_loss(logits, taught, _LABELS, 0.5, 1.0, **functions)[0]

    return _against_whole(loss, student, layout, patches)


def grpo(layout: Layout, patches: Patches) -> Run:
    """The labels' log-probabilities, weighted as by advantages."""

    def loss(logits: Tensor, _: Any) -> Any:
        sharded = importlib.import_module(_SHARDED)
        return (
            sharded.compute_logps_and_entropy_from_logits(logits, _LABELS)[0] * drawn(TOKENS)
        ).sum()

    return _against_whole(loss, 8, layout, patches)

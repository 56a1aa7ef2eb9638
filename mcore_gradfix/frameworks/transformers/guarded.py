"""How the guard reads a step of `Trainer`: the parameters that every rank holds whole."""

import weakref
from collections.abc import Iterator
from typing import Any

from ...patching.framework import DataParallel
from .tensor_parallel import SUMMED_LATER, plain_shards, tp_group
from .trainer import MODULE, groups, pretrained_model

AFTER_UPDATE = MODULE, "Trainer._maybe_log_save_evaluate"
norms: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""By which each trainer has last clipped."""


def before_clipping(trainer: Any) -> None:
    """`Trainer` has no method for its update, so its lifecycle calls this for the guard to hook."""


def _replicated(trainer: Any) -> Iterator[tuple[str, Any]]:
    model = pretrained_model(trainer)
    shards = plain_shards(model) if tp_group(model) is not None else set()
    for name, parameter in trainer.model.named_parameters():
        if not hasattr(parameter, "placements") and parameter not in shards:
            yield name, parameter


def _why_unreadable(trainer: Any) -> str | None:
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if is_fsdp1 or not any(each.requires_grad for _, each in _replicated(trainer)):
        return "every trained parameter is sharded, so no two ranks have one to compare"
    return None


def _clipping_threshold(trainer: Any) -> float:
    """0, for no check of the norm, if shards count in it."""
    whole = {each for _, each in _replicated(trainer)}
    has_shards = any(
        each.requires_grad and each not in whole for each in trainer.model.parameters()
    )
    return 0.0 if has_shards else float(trainer.args.max_grad_norm or 0)


def _coarsest_spacing(trainer: Any) -> float:
    import torch

    trained = (each for each in trainer.model.parameters() if each.requires_grad)
    return max(torch.finfo(each.dtype).eps for each in trained)


def _loss_scale(trainer: Any) -> float:
    return 1.0 if (scaler := trainer.accelerator.scaler) is None else float(scaler.get_scale())


DATA_PARALLEL = DataParallel(
    passes=((MODULE, "Trainer.training_step"),),
    update=(__name__, before_clipping.__name__),
    after_update=AFTER_UPDATE,
    is_guarded=lambda trainer: bool(groups(trainer)) and not trainer.is_deepspeed_enabled,
    parameters=_replicated,
    device=lambda trainer: trainer.args.device,
    replicas=lambda trainer, _: groups(trainer)["world"],
    share_of_the_norm=lambda trainer, _: 1 / trainer.accelerator.num_processes,
    coarsest_spacing=_coarsest_spacing,
    clipping_threshold=_clipping_threshold,
    clipping_norm=lambda trainer, _: None if norms.get(trainer) is None else float(norms[trainer]),
    loss_scale=_loss_scale,
    changed_after_backward=lambda t: {p for _, p in _replicated(t) if hasattr(p, SUMMED_LATER)},
    why_unreadable=_why_unreadable,
    remedy="turn on the patches for transformers, if any is off. mcore-gradfix check -- COMMAND "
    "shows whether the release is at fault; if not, look for code that changes gradients",
)

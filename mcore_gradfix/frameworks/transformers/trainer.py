"""What a `Trainer` says of its model, its ranks and its step."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...patching.framework import GradientPart
from ..pytorch import local

MODULE = "transformers.trainer"


def pretrained_model(trainer: Any) -> Any:
    """The outermost model of transformers, under PEFT's and other wrappers. Or else the user's."""
    from transformers import PreTrainedModel

    models = (each for each in trainer.model.modules() if isinstance(each, PreTrainedModel))
    return next(models, trainer.model)


def tp_size(trainer: Any) -> int:
    """The ranks that take the same batch, under transformers' TP or DeepSpeed's."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    own = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1  # from 4.53
    return max(int(own), layout.tp_size if layout else 1)


def data_ranks(trainer: Any) -> int:
    """Those over which the gradients are averaged."""
    return int(trainer.accelerator.num_processes) // tp_size(trainer)


def is_divided_later(trainer: Any, count: Any) -> bool:
    """Whether `training_step` divides what `compute_loss` returns by the accumulation steps."""
    from transformers import Trainer

    says = getattr(trainer, "loss_is_scaled_for_ga", None)
    if says is not None and hasattr(Trainer, "loss_is_scaled_for_ga"):  # it is read from 5.19
        return not says
    is_counted = trainer.model_accepts_loss_kwargs and count is not None
    return not is_counted and trainer.compute_loss_func is None


def splits_sequences(trainer: Any) -> bool:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    return any(getattr(layout, size, 1) > 1 for size in ("cp_size", "sp_size"))


def micro_batches(trainer: Any) -> int:
    """Of this rank in this step. An epoch's last step may have fewer than the others."""
    usual = trainer.args.gradient_accumulation_steps
    return int(getattr(trainer, "current_gradient_accumulation_steps", usual))


@contextlib.contextmanager
def dividing_by(accelerator: Any, steps: int) -> Iterator[None]:
    """accelerate divides each loss by its own count of accumulation steps."""
    before, accelerator.gradient_accumulation_steps = accelerator.gradient_accumulation_steps, steps
    try:
        yield
    finally:
        accelerator.gradient_accumulation_steps = before


def ends_the_step(trainer: Any) -> bool:
    """After `training_step`: whether clipping comes next. DeepSpeed has updated by then."""
    return bool(trainer.accelerator.sync_gradients) and not trainer.is_deepspeed_enabled


def groups(trainer: Any) -> dict[str, Any]:
    import torch.distributed as dist

    is_spread = trainer.accelerator.num_processes > 1 and dist.is_initialized()
    return {"world": dist.group.WORLD} if is_spread else {}


def reduced_gradients(trainer: Any) -> Iterator[GradientPart]:
    for parameter in trainer.model.parameters():
        if parameter.grad is not None:
            yield GradientPart(parameter, 0, local(parameter.grad).to_dense().reshape(-1))


def synchronize() -> None:
    import torch

    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        torch.accelerator.synchronize()

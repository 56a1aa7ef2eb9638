"""What `Trainer`'s methods do to a loss, from copies of them on a toy trainer."""

import contextlib
from collections.abc import Callable
from typing import Any

from mcore_gradfix.frameworks.transformers.trainer import MODULE
from mcore_gradfix.patching import Trial, defined, target
from mcore_gradfix.patching.trial import Blank, Inert

STEP, LOSS, BATCHES = "Trainer.training_step", "Trainer.compute_loss", "Trainer.get_batch_samples"
COUNT = "num_items_in_batch"


def methods() -> tuple[Any, ...]:
    """A trial's answer holds until one of them is replaced."""
    return tuple(defined(MODULE, name) for name in (STEP, LOSS, BATCHES))


def weights_of_losses(
    loss: Callable[..., Any],
    lengths: tuple[int, ...],
    takes_count: bool = True,
    ranks: int = 1,
    tp: int = 1,
    has_layout: bool = False,
    averages: bool = True,
    n_gpu: int = 1,
) -> list[float]:
    """What goes to the backward pass, for micro-batches with so many labels, on alike ranks.

    `loss` stands for the model. `has_layout` says whether accelerate knows of the TP ranks.
    """
    import torch

    losses: list[float] = []
    sizes = {"tp_size": tp, "non_data_parallel_size": tp, "cp_size": 1, "sp_size": 1}
    accelerator = Blank(
        num_processes=ranks,
        parallelism_config=Blank(**sizes) if has_layout else None,
        gather=lambda count: count.repeat(ranks),
        backward=lambda scaled, **_: losses.append(float(scaled.mean())),
    )
    args = Blank(
        gradient_accumulation_steps=len(lengths),
        average_tokens_across_devices=averages,
        world_size=ranks,
        n_gpu=n_gpu,
        past_index=-1,
    )

    class Model(Blank):
        training, train, _tp_size = True, Inert(), tp

        def __call__(self, **inputs: Any) -> dict[str, Any]:
            return {"loss": loss(**inputs)}

    with Trial("Trainer's scaling of the loss") as trial:
        trainer = trial.instance(
            target(MODULE, "Trainer"),
            args=args,
            model=Model(),
            accelerator=accelerator,
            model_accepts_loss_kwargs=takes_count,
            current_gradient_accumulation_steps=len(lengths),
            _prepare_context_parallel_inputs=lambda _, inputs: (contextlib.nullcontext, inputs),
            _prepare_inputs=lambda inputs: inputs,
            compute_loss_context_manager=contextlib.nullcontext,
        )
        batches = ({"labels": torch.ones(1, length, dtype=torch.int64)} for length in lengths)
        fetched, count = trainer.get_batch_samples(batches, len(lengths), torch.device("cpu"))
        for batch in fetched:
            trainer.training_step(trainer.model, batch, count)
    return losses


def mean_of_one(labels: Any, num_items_in_batch: Any = None) -> Any:
    """A model that ignores the count."""
    return labels.new_ones(()).float()


def counted_ones(labels: Any, num_items_in_batch: Any) -> Any:
    return labels.sum().float() / num_items_in_batch

"""One training run on fresh ranks, and the loss of the checkpoint that it leaves."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mcore_gradfix.harness.jobs import present_weights, run_on_one_rank
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.harness.weights import load_shards
from mcore_gradfix.rigs.models import ALL_MODELS

from .batches import TextBatches
from .cases import Case
from .saved import SNAPSHOT_EVERY
from .weights import Weights

_WIDER = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
_WARM_UP = 0.05
_TIMEOUT = 1800


@dataclass
class History:
    """What one rank saw."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    snapshots: list[Weights] = field(default_factory=list)


def job_for(case: Case, batches: TextBatches) -> Job:
    model = ALL_MODELS[case.model]
    config = model.hf_config()
    text_config = config.get_text_config()
    text_config.update({name: size for name, size in _WIDER.items() if hasattr(text_config, name)})
    job = model.job(case.lora, hf_config=config, batches=batches)
    return dataclasses.replace(job, distributed_optimizer=True)  # ms-swift's default


def train(
    job: Job, layout: Layout, start: Weights | None, steps: int, peak_rate: float, patched: bool
) -> list[History]:
    def work() -> History:
        history = History()
        in_order = dataclasses.replace(
            job, token_losses=lambda model, _: job.token_losses(model, len(history.losses))
        )
        trainer = Trainer(in_order, layout, start)
        for number in range(steps):
            for group in trainer.optimizer.param_groups:
                group["lr"] = peak_rate * _schedule(number, steps)
            step = trainer.step()
            history.losses.append(step.loss)
            history.norms.append(step.grad_norm)
            if (number + 1) % SNAPSHOT_EVERY == 0:
                history.snapshots.append(present_weights(trainer))
        return history

    patches = {"strict": True} if patched else None
    return run_patched(work, layout.world_size, patches, timeout=_TIMEOUT)


def _schedule(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine down to a tenth."""
    cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
    return min((step + 1) / (_WARM_UP * steps), cosine)


def starting_point(job: Job, pretrained: Weights) -> tuple[Weights, Mapping[str, tuple[int, ...]]]:
    """`pretrained` with any adapters at no effect, and the model's `stacked_sections`."""
    step = run_on_one_rank(job)

    def value(name: str, drawn: Tensor) -> Tensor:
        if ".lora_" in name:
            return drawn if ".lora_A." in name else torch.zeros_like(drawn)
        return pretrained[name.removeprefix("base_model.model.").replace(".base_layer.", ".")]

    return {name: value(name, drawn) for name, drawn in step.weights.items()}, step.sections


def held_out_losses(job: Job, checkpoints: Sequence[Weights], batches: int) -> list[float]:
    """Each checkpoint on one rank, as it would be served."""

    def work() -> list[float]:
        model, found = Trainer(job, Layout(), None).model.eval(), []
        torch.set_grad_enabled(False)
        for weights in checkpoints:
            load_shards(model, weights)
            losses = (float(job.token_losses(model, number).mean()) for number in range(batches))
            found.append(statistics.fmean(losses))
        return found

    return run_patched(work, 1, None, timeout=_TIMEOUT)[0]

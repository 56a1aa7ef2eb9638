"""Three updates of Megatron's offloading optimizer after a load."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core import optimizer as optimizers
from torch import Tensor

from ..harness.checkpoints import collect_results_here
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.trainer import Trainer
from .gpt import gpt_job
from .runner import new_folder
from .steps import compared, drawn

_HALF: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
_FORMAT = {"distrib_optim_sharding_type": "dp_reshardable"}


def _trainer(load: Callable[[Any], None] | None = None, **settings: Any) -> Trainer:
    trainer = Trainer(gpt_job(distributed_optimizer=True, **_HALF), Layout(), None)
    if load:
        load(trainer.model)
    config = optimizers.OptimizerConfig(
        lr=0.05, optimizer_cpu_offload=True, use_distributed_optimizer=True, **_HALF, **settings
    )
    trainer.optimizer = optimizers.get_megatron_optimizer(
        config, trainer.ddps, use_gloo_process_groups=False
    )
    return trainer


def _updates(trainer: Trainer, steps: range) -> dict[str, Tensor]:
    """From drawn gradients, so that bf16 rounds nothing but the weights."""
    weights, found = [*trainer.model.parameters()], {}
    for step in steps:
        before = torch.cat([each.detach().flatten().float() for each in weights])
        for each in weights:
            each.main_grad.copy_(drawn(step, *each.shape)[-1] / 256)
        trainer.optimizer.step()
        found[f"step{step}"] = torch.cat([each.detach().flatten() for each in weights]) - before
    return found


def resumed(layout: Layout, patches: Patches, fraction: float) -> Run:
    """Against the run that never stopped."""
    folder = str(new_folder())

    def build() -> Trainer:
        return _trainer(use_precision_aware_optimizer=True, optimizer_offload_fraction=fraction)

    def request(trainer: Trainer, is_loading: bool) -> dict[str, Any]:
        model = trainer.model.sharded_state_dict()
        state = trainer.optimizer.sharded_state_dict(model, is_loading, metadata=_FORMAT)
        return {"model": model, "optimizer": state}

    def train(stops: bool) -> dict[str, Tensor]:
        _updates(trainer := build(), range(1, 3))
        if stops:
            collect_results_here()
            dist_checkpointing.save(request(trainer, False), folder)
            saved = dist_checkpointing.load(request(trainer := build(), True), folder)
            trainer.model.load_state_dict(saved["model"])
            trainer.optimizer.load_state_dict(saved["optimizer"])
        return _updates(trainer, range(3, 6))

    return compared(lambda: train(True), lambda: train(False), layout, patches)


def fine_tuned(layout: Layout, patches: Patches) -> Run:
    """Weights that are loaded after the optimizer is built, against those loaded before."""

    def train(loads_first: bool) -> dict[str, Tensor]:
        def load(model: Any) -> None:
            for each in model.parameters():
                each.data.copy_(drawn(*each.shape))

        trainer = _trainer(load if loads_first else None, optimizer_offload_fraction=0.5)
        if not loads_first:
            load(trainer.model)
            trainer.optimizer.reload_model_params()
        return _updates(trainer, range(1, 4))

    return compared(lambda: train(False), lambda: train(True), layout, patches)

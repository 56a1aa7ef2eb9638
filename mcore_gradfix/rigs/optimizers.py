"""What Megatron's optimizers make of right gradients: their norm, an update, and its rate."""

import copy
import dataclasses
from typing import Any

import torch
from megatron.core import optimizer as optimizers
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from torch import Tensor

from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.trainer import Job, Trainer
from .gpt import LENGTH, VOCABULARY, gpt_config, gpt_job, te_layer
from .steps import compared


def _staged_mtp(layout: Layout, is_tied: bool) -> Any:
    fields = {"pipeline_dtype": torch.float32, "gradient_accumulation_fusion": is_tied}
    config = gpt_config(layout, num_layers=2, mtp_num_layers=1, **fields)
    layer = te_layer(config)
    return GPTModel(
        config,
        layer,
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=is_tied,
        position_embedding_type="rope",
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, True),
    )


def staged_mtp_job(is_tied: bool = False) -> Job:
    def token_losses(model: Any, number: int) -> Any:
        text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=torch.manual_seed(number))
        tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
        positions, counted = torch.arange(LENGTH).expand(2, -1), torch.ones(2, LENGTH)
        return model(tokens, positions, None, labels=labels, loss_mask=counted)

    return Job(lambda layout: _staged_mtp(layout, is_tied), token_losses, batch_shape=(2, LENGTH))


def staged_mtp_trainer(layout: Layout, decoupled_lr: float | None = None) -> Trainer:
    trainer = Trainer(staged_mtp_job(), layout, None)
    config = optimizers.OptimizerConfig(lr=1e-3, decoupled_lr=decoupled_lr, weight_decay=0.0)
    overrides = optimizers.get_standard_config_overrides(config)
    trainer.optimizer = optimizers.get_megatron_optimizer(
        config, trainer.ddps, overrides, use_gloo_process_groups=False
    )
    for group in trainer.optimizer.param_groups:
        group["lr"] = group["max_lr"]  # as the scheduler would
    return trainer


def embedding_update(layout: Layout, patches: Patches) -> Run:
    """Adam's first step moves a weight by its learning rate."""

    def largest_move() -> dict[str, Tensor]:
        trainer = staged_mtp_trainer(layout, decoupled_lr=0.1)
        weight = trainer.model.embedding.word_embeddings.weight
        before = weight.detach().clone()
        trainer.step()
        return {"embedding": (weight.detach() - before).abs().max()[None]}

    return compared(largest_move, lambda: {"embedding": torch.tensor([0.1])}, layout, patches)


def two_rate_trainer(layout: Layout, distributed: bool = True) -> Trainer:
    """As ms-swift builds its groups for `vit_lr`: they differ in nothing but their rates."""
    # Before 0.19, the distributed optimizer cannot load fp32 parameters.
    half: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
    job = dataclasses.replace(gpt_job(**half), distributed_optimizer=distributed)
    trainer = Trainer(job, layout, None)
    config = optimizers.OptimizerConfig(lr=1e-3, use_distributed_optimizer=distributed, **half)
    slower = {optimizers.ParamKey(name="*.mlp.*"): {"max_lr": 1e-5}}
    trainer.optimizer = optimizers.get_megatron_optimizer(
        config, trainer.ddps, slower, use_gloo_process_groups=False
    )
    return trainer


def resumed_rates(layout: Layout, patches: Patches, distributed: bool = True) -> Run:
    def rates(is_resumed: bool) -> dict[str, Tensor]:
        trainer = two_rate_trainer(Layout(), distributed)
        trainer.step()
        if is_resumed:
            trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))
        return {"rates": torch.tensor([each["max_lr"] for each in trainer.optimizer.param_groups])}

    return compared(lambda: rates(True), lambda: rates(False), layout, patches)

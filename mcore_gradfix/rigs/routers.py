"""Megatron's real router under its real schedule, and the same losses written out in full."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from ..compare.step import Step
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_step
from ..harness.trainer import Job, Trainer
from ..harness.weights import load_shards
from .steps import step_of
from .uncounted import TrainerWithoutCount

WIDTH, EXPERTS, TOPK, LENGTH, COEFFICIENT = 8, 4, 2, 16, 0.3
# Pairs add up to even numbers: from 0.20, seq_aux_loss rounds the mean length down.
LENGTHS = torch.tensor([16, 6, 3, 9, 13, 15, 2, 4])
WEIGHT = torch.randn(EXPERTS, WIDTH, generator=torch.Generator().manual_seed(0))
HIDDEN = torch.randn(LENGTH, len(LENGTHS), WIDTH, generator=torch.Generator().manual_seed(1))


class RouterAlone(MegatronModule):  # type: ignore[misc]
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())
        self.router.set_layer_number(1)

    def set_input_tensor(self, tensor: Tensor) -> None:
        pass

    def forward(self, hidden: Tensor, padding: Tensor | None) -> Any:
        return self.router(hidden, padding_mask=padding)[0]


@dataclass(frozen=True)
class Loss:
    """One auxiliary loss on one global batch of eight sequences. The main loss is zero."""

    kind: str
    per_token: bool = True
    padded: bool = False
    micro_batch_size: int = 2
    mtp_depths: int = 0
    """The router is that of a repeated MTP layer, and this is one of its depths."""
    ragged: bool = False
    """A micro-batch ends where its layout lets it, and has a mask only if it has padding."""

    @property
    def valid(self) -> Tensor:
        return torch.arange(LENGTH)[:, None] < (LENGTHS if self.padded else LENGTHS * 0 + LENGTH)

    def job(self) -> Job:
        return Job(self._build, self._token_losses, len(LENGTHS) // self.micro_batch_size)

    def _build(self, layout: Layout) -> RouterAlone:
        if self.kind == "z_loss":
            loss = {"moe_router_load_balancing_type": "none", "moe_z_loss_coeff": COEFFICIENT}
        else:
            loss = {"moe_router_load_balancing_type": self.kind, "moe_aux_loss_coeff": COEFFICIENT}
        config = TransformerConfig(
            num_layers=1,
            hidden_size=WIDTH,
            num_attention_heads=8,
            num_moe_experts=EXPERTS,
            moe_router_topk=TOPK,
            add_bias_linear=False,
            calculate_per_token_loss=self.per_token,
            **loss,
            **layout.config,
        )
        model = RouterAlone(config)
        if self.mtp_depths:
            if not hasattr(config, "mtp_use_repeated_layer"):
                raise NotImplementedError("this release cannot repeat an MTP layer")
            config.mtp_use_repeated_layer, config.mtp_num_layers = True, self.mtp_depths
            model.router.is_mtp_layer = True
        return model

    def _token_losses(self, model: Any, number: int) -> Any:
        cp, tp = (
            parallel_state.get_context_parallel_group(),
            parallel_state.get_tensor_model_parallel_group(),
        )
        hidden, valid = (
            whole.split(self.micro_batch_size, 1)[number] for whole in (HIDDEN, self.valid)
        )
        longest = int(valid.sum(0).max())
        length = longest + -longest % (cp.size() * tp.size()) if self.ragged else LENGTH
        has_mask = self.padded and not (self.ragged and valid[:length].all())
        hidden, valid = (whole[:length].chunk(cp.size())[cp.rank()] for whole in (hidden, valid))
        hidden, padding = (
            part.chunk(tp.size())[tp.rank()].contiguous() for part in (hidden, ~valid)
        )
        probs = model(hidden, padding if has_mask else None)
        return (0 * probs.sum()).expand(int(valid.sum()))

    def closed_form(self, dp: int) -> Tensor:
        weight = WEIGHT.double().requires_grad_()
        # The global loss sees one micro-batch from each data-parallel rank at a time.
        size = self.micro_batch_size * (dp if self.kind == "global_aux_loss" else 1)
        batches = list(
            zip((HIDDEN.double() @ weight.T).split(size, 1), self.valid.split(size, 1), strict=True)
        )
        total, history = weight.new_zeros(()), list[Tensor]()
        for logits, valid in batches:
            share = valid.sum() / self.valid.sum() if self.per_token else 1 / len(batches)
            total = total + share * self._of_batch(logits, valid, history)
        return torch.autograd.grad(COEFFICIENT * total / (self.mtp_depths or 1), weight)[0]

    def _of_batch(self, logits: Tensor, valid: Tensor, history: list[Tensor]) -> Any:
        if self.kind == "z_loss":
            return logits[valid].logsumexp(-1).square().mean()
        probs = logits.softmax(-1) * valid[..., None]
        chosen = (
            torch.zeros_like(probs).scatter(-1, logits.topk(TOPK).indices, 1) * valid[..., None]
        )
        tokens = valid.sum()
        if self.kind == "seq_aux_loss":
            sequences = valid.shape[1]
            overlap = (probs.sum(0) * chosen.sum(0)).sum() / sequences
            return EXPERTS * overlap / (TOPK * (tokens / sequences) ** 2)
        counts = chosen.sum((0, 1))
        if self.kind == "global_aux_loss":
            history.append(counts)
            counts = sum(history) * counts.sum() / torch.stack(history).sum()
        return EXPERTS * probs.sum((0, 1)) @ counts / (TOPK * tokens**2)


def run(
    layout: Layout, patches: Patches, kind: str, counted: bool = True, **loss_fields: Any
) -> Run:
    trainer = Trainer if counted else TrainerWithoutCount
    return run_several(layout, patches, {"router.weight": Loss(kind, **loss_fields)}, trainer)


def three_steps(layout: Layout, patches: Patches, kind: str, **loss_fields: Any) -> Run:
    """Each from the same weights, since the router keeps counts that a step has to reset."""
    loss, names = Loss(kind, **loss_fields), ("step1", "step2", "step3")

    def steps() -> Step:
        trainer, found = Trainer(loss.job(), layout, {"router.weight": WEIGHT}), {}
        for name in names:
            load_shards(trainer.chunks, trainer.weights)
            found[name] = trainer.step().grads["router.weight"]
        return step_of(found)

    expected = dict.fromkeys(names, loss.closed_form(layout.dp))
    return run_step(steps, layout.world_size, step_of(expected), patches)


def run_several(
    layout: Layout, patches: Patches, losses: Mapping[str, Loss], trainer: type[Trainer] = Trainer
) -> Run:
    """A router for each loss, on the same ranks. Its gradient goes by the loss's name."""

    def step() -> Step:
        steps = {
            name: trainer(loss.job(), layout, {"router.weight": WEIGHT}).step()
            for name, loss in losses.items()
        }
        found = step_of({name: each.grads["router.weight"] for name, each in steps.items()})
        return replace(found, grad_norm=math.hypot(*(each.grad_norm for each in steps.values())))

    # With no count to weight them by, micro-batches weigh the same.
    counted = not issubclass(trainer, TrainerWithoutCount)
    expected = {
        name: replace(loss, per_token=loss.per_token and counted).closed_form(layout.dp)
        for name, loss in losses.items()
    }
    return run_step(step, layout.world_size, step_of(expected), patches)

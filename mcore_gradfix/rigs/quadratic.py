"""A model whose reduced gradient has a closed form, for Megatron's real DDP and FSDP.

Rank r's loss is c(r) * |p|^2 / 2, so its gradient is c(r) * p. Any shard of a reduced gradient is
then a known number times the same shard of the parameter.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    TorchFullyShardedDataParallel,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from .. import status
from ..compare.difference import TOLERANCE
from ..compare.step import Step
from ..frameworks.megatron.gradients import reduced_gradients
from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched
from .steps import step_of

FLAG = "average_in_collective"
MICRO_BATCHES = 2

Shard = tuple[str, Tensor, Tensor]
"""Its kind, "dense" or "expert", then a flat part of a gradient, and its closed form."""


def coefficient(rank: int) -> float:
    return 1.0 + rank**2


def tokens(rank: int) -> int:
    return 3 + rank


class Square(nn.Module):
    def __init__(self, expert: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.rand(48, 16))
        vars(self.weight).update(allreduce=not expert)

    def forward(self, scale: Tensor) -> Tensor:
        return scale * self.weight.square().sum() / 2


class Quadratic(MegatronModule):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.dense = nn.ModuleList(Square(expert=False) for _ in range(3))
        self.mlp: Any = nn.Module()
        self.mlp.experts = nn.ModuleList(
            Square(expert=True) for _ in range(2 if config.num_moe_experts else 0)
        )
        self.to(config.params_dtype)

    def forward(self, scale: Tensor) -> Any:
        return sum(layer(scale) for layer in (*self.dense, *self.mlp.experts))


@dataclass(frozen=True)
class Setup:
    """`ep=None` is a dense model. `ddp` and `model` go to the two configs."""

    world: int = 2
    tp: int = 1
    cp: int = 1
    ep: int | None = None
    gtp: int = 1
    instances: int = 1
    per_token: bool = False
    fsdp: bool = False
    torch_fsdp2: bool = False
    sharp: str | None = None
    ddp: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {
            "tensor_model_parallel_size": self.tp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep or 1,
            "expert_tensor_parallel_size": 1 if self.ep else None,
        }

    def initialize(self) -> None:
        parallel_state.initialize_model_parallel(
            **self._sizes,
            num_distributed_optimizer_instances=self.instances,
            create_gloo_process_groups=False,
            use_sharp=bool(self.sharp),
            sharp_enabled_group=self.sharp,
            **({"gtp_remat_size": self.gtp} if self.gtp > 1 else {}),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)

    def module(self) -> Quadratic:
        torch.manual_seed(0)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=16 * self.tp,
            num_attention_heads=self.tp,
            num_moe_experts=self.ep and 2 * self.ep,
            add_bias_linear=False,
            calculate_per_token_loss=self.per_token,
            **self._sizes,
            **({"gtp_weight_remat_size": self.gtp} if self.gtp > 1 else {}),
            **self.model,
        )
        return on_device(Quadratic(config))

    def ddp_config(self, **more: Any) -> Any:
        options: dict[str, Any] = {"num_distributed_optimizer_instances": self.instances}
        if self.instances > 1 or self.fsdp:
            options["use_distributed_optimizer"] = True
        if self.fsdp:
            options.update(
                use_megatron_fsdp=True,
                data_parallel_sharding_strategy="optim_grads_params",
                overlap_grad_reduce=True,
            )
        return DistributedDataParallelConfig(**{**options, **self.ddp, **more})

    def wrap(self, ddp_config: Any, module: Any = None, **options: Any) -> Any:
        module = self.module() if module is None else module
        if self.fsdp or self.torch_fsdp2:
            wrapper = FullyShardedDataParallel if self.fsdp else TorchFullyShardedDataParallel
            return wrapper(module.config, ddp_config, module, [Square], **options)
        return DistributedDataParallel(module.config, ddp_config, module, **options)

    def step(self, model: Any) -> list[Shard]:
        """This rank's shards of the reduced gradient, each with its closed form."""
        rank = torch.distributed.get_rank()
        scale = on_device(torch.tensor(coefficient(rank) / MICRO_BATCHES))
        model.zero_grad_buffer()
        for remaining in reversed(range(MICRO_BATCHES)):
            with model.no_sync() if remaining else contextlib.nullcontext():
                model(scale).backward()
        counted = on_device(torch.tensor(tokens(rank))) if self.per_token else None
        finalize_model_grads([model], counted)
        experts = {id(p) for name, p in model.named_parameters() if ".experts." in name}
        shards = []
        for parameter, start, grad in reduced_gradients(model):
            kind = "expert" if id(parameter) in experts else "dense"
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            weight = local.detach().flatten()[start : start + len(grad)].double()
            shards.append((kind, grad.double(), weight * self.closed_form(kind, rank)))
        return shards

    def closed_form(self, kind: str, rank: int) -> float:
        """From Megatron's rank order, in which TP and EP vary fastest, and not from its groups."""
        data_ranks = range(rank % self.tp, self.world, self.tp)
        ep = self.ep or 1
        replicas = data_ranks if kind == "dense" else range(rank % ep, self.world, ep)
        divisor = sum(map(tokens, data_ranks)) if self.per_token else len(data_ranks)
        return sum(map(coefficient, replicas)) / divisor

    def run(
        self, patches: Patches = None, build: Callable[[], Any] | None = None, **config: Any
    ) -> "QuadraticRun":
        """A step of the model that `build` wraps, or of one wrapped with `config`."""

        def work() -> Any:
            self.initialize()
            model = build() if build else self.wrap(self.ddp_config(**config))
            return self.step(model), getattr(model.ddp_config, FLAG), status()

        # Not `run_step`: a wrapper chooses its shards, so their closed form comes from the ranks.
        ranks, flags, statuses = zip(*run_patched(work, self.world, patches), strict=True)
        (flag,) = set(flags)
        kinds, grads, expected = zip(*(shard for rank in ranks for shard in rank), strict=True)
        return QuadraticRun([_joined(kinds, grads)], statuses, _joined(kinds, expected), flag)


def _joined(kinds: Sequence[str], parts: Sequence[Tensor]) -> Step:
    pairs = list(zip(kinds, parts, strict=True))
    return step_of(
        {k: torch.cat([part for kind, part in pairs if kind == k]) for k in sorted({*kinds})}
    )


@dataclass(frozen=True)
class QuadraticRun(Run):
    """Its one step holds every rank's shards end to end, under "dense" and "expert"."""

    flag: bool
    """What `average_in_collective` came to be."""

    def has_ratio(self, kind: str, ratio: float) -> bool:
        """To the closed form, in every element."""
        found = self.steps[0].grads[kind] / self.reference.grads[kind]
        return len(found) > 0 and bool(((found / ratio - 1).abs() <= TOLERANCE).all())

    @property
    def is_right(self) -> bool:
        return all(self.has_ratio(kind, 1) for kind in {"dense", *self.reference.grads})


def run(layout: Layout, patches: Patches, **setup_fields: Any) -> QuadraticRun:
    """The model has experts if `layout.ep` is above one, or if `ep` is given."""
    setup_fields.setdefault("ep", layout.ep if layout.ep > 1 else None)
    return Setup(layout.world_size, layout.tp, layout.cp, **setup_fields).run(patches)

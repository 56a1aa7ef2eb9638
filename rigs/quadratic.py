"""A model whose reduced gradient has a closed form, for Megatron's real DDP and FSDP.

Rank r's loss is c(r) * |p|^2 / 2, so its gradient is c(r) * p. Any shard of a reduced gradient is
then a known number times the same shard of the parameter.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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

import mcore_gradfix
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu import run_ranks

FLAG = "average_in_collective"
MICRO_BATCHES = 2

Shard = tuple[str, Tensor, Tensor]
"""Its kind, "dense" or "expert", and two tensors of one shape."""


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
        return Quadratic(config)

    def ddp_config(self, **more: Any) -> Any:
        options: dict[str, Any] = {"num_distributed_optimizer_instances": self.instances}
        if self.instances > 1 or self.fsdp:
            options["use_distributed_optimizer"] = True
        if self.fsdp:
            options.update(
                use_megatron_fsdp=True,
                data_parallel_sharding_strategy="optim_grads_params",
                overlap_grad_reduce=True,
                gradient_reduce_div_fusion=False,  # gloo has no PREMUL_SUM
            )
        return DistributedDataParallelConfig(**{**options, **self.ddp, **more})

    def wrap(self, ddp_config: Any, module: Any = None, **options: Any) -> Any:
        module = self.module() if module is None else module
        if self.fsdp:
            return FullyShardedDataParallel(module.config, ddp_config, module, [Square], **options)
        return DistributedDataParallel(module.config, ddp_config, module, **options)

    def step(self, model: Any) -> list[Shard]:
        """This rank's shards of the reduced gradient, each with its closed form."""
        rank = torch.distributed.get_rank()
        scale = torch.tensor(coefficient(rank) / MICRO_BATCHES)
        model.zero_grad_buffer()
        for remaining in reversed(range(MICRO_BATCHES)):
            with model.no_sync() if remaining else contextlib.nullcontext():
                model(scale).backward()
        return self._finalized(model, _fsdp_shards if self.fsdp else _ddp_shards)

    def _finalized(self, model: Any, shards: Callable[[Any], Iterator[Shard]]) -> list[Shard]:
        rank = torch.distributed.get_rank()
        finalize_model_grads([model], torch.tensor(tokens(rank)) if self.per_token else None)
        return [
            (kind, grad.double(), parameter.double() * self.closed_form(kind, rank))
            for kind, parameter, grad in shards(model)
        ]

    def ratios(self, model: Any) -> dict[str, tuple[float, ...]]:
        """Take a step. For dense and expert parameters, each gradient over the closed form."""
        found: dict[str, list[float]] = {}
        for kind, grad, expected in self.step(model):
            found.setdefault(kind, []).extend((grad / expected).flatten().tolist())
        return {kind: _extremes(values) for kind, values in found.items() if values}

    def closed_form(self, kind: str, rank: int) -> float:
        """From Megatron's rank order, in which TP and EP vary fastest, and not from its groups."""
        data_ranks = range(rank % self.tp, self.world, self.tp)
        ep = self.ep or 1
        replicas = data_ranks if kind == "dense" else range(rank % ep, self.world, ep)
        divisor = sum(map(tokens, data_ranks)) if self.per_token else len(data_ranks)
        return sum(map(coefficient, replicas)) / divisor

    def run(self, patch: Mapping[str, Any] | None = None, **config: Any) -> "Outcome":
        """Wrap the model and take a step on each rank. `patch` holds `apply()`'s arguments."""

        def work() -> Outcome:
            if patch is not None:
                mcore_gradfix.apply(**patch)
            self.initialize()
            return self.outcome(self.wrap(self.ddp_config(**config)))

        return Outcome.of(run_ranks(work, self.world))

    def outcome(self, model: Any) -> "Outcome":
        ratios = self.ratios(model)
        return Outcome(ratios, getattr(model.ddp_config, FLAG), mcore_gradfix.status())

    def step_on_torch_fsdp2(self) -> list[Shard]:
        """As `step`, of one micro-batch, in Megatron's wrapper of torch's own FSDP2."""
        rank, module = torch.distributed.get_rank(), self.module()
        model = TorchFullyShardedDataParallel(module.config, self.ddp_config(), module, [Square])
        model(torch.tensor(coefficient(rank))).backward()
        return self._finalized(model, _fsdp_shards)


def _extremes(values: Sequence[float]) -> tuple[float, ...]:
    """Python's `min` and `max` would pass over a NaN."""
    return tuple(map(float, torch.tensor(values, dtype=torch.float64).aminmax()))


def _ddp_shards(ddp: Any) -> Iterator[Shard]:
    """After a reduce-scatter only this rank's part of each bucket holds the result."""
    for kind, buffers in (("dense", ddp.buffers), ("expert", ddp.expert_parallel_buffers)):
        for buffer in buffers:
            if not ddp.ddp_config.use_distributed_optimizer:
                yield from ((kind, p.detach(), p.main_grad) for p in buffer.params)
                continue
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                both = (bucket.param_data, bucket.grad_data)
                parameter, grad = (data.chunk(group.size())[group.rank()] for data in both)
                yield kind, parameter[parameter != 0], grad[parameter != 0]  # zeros are padding


def _fsdp_shards(fsdp: Any) -> Iterator[Shard]:
    for name, parameter in fsdp.named_parameters():
        if parameter.to_local().numel():
            kind = "expert" if ".experts." in name else "dense"
            yield kind, parameter.to_local().detach(), parameter.grad.to_local()


@dataclass
class Outcome:
    ratios: dict[str, tuple[float, ...]]
    """The smallest and the largest, for each kind of parameter."""
    flag: bool
    statuses: dict[str, mcore_gradfix.PatchStatus]

    @property
    def status(self) -> mcore_gradfix.PatchStatus:
        return self.statuses[FLAG]

    @classmethod
    def of(cls, ranks: Sequence["Outcome"]) -> "Outcome":
        assert len({rank.flag for rank in ranks}) == 1
        ratios = {}
        for kind in {kind for rank in ranks for kind in rank.ratios}:
            values = [value for rank in ranks for value in rank.ratios.get(kind, ())]
            ratios[kind] = _extremes(values)
        return cls(ratios, ranks[0].flag, ranks[0].statuses)

    def has_ratio(self, kind: str, ratio: float) -> bool:
        return all(abs(found / ratio - 1) <= TOLERANCE for found in self.ratios[kind])

    @property
    def is_right(self) -> bool:
        return "dense" in self.ratios and all(self.has_ratio(kind, 1) for kind in self.ratios)

"""Three updates of Megatron's less usual optimizers, against those of one rank."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as optimizers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched
from ..harness.trainer import Trainer
from .gpt import gpt_job
from .steps import compared, drawn

_STEPS = 3
_ADAMW: dict[str, Any] = {"lr": 0.25, "weight_decay": 0.5}


def _changes(weights: Callable[[], Tensor], step: Callable[[int], Any]) -> dict[str, Tensor]:
    seen = [weights().detach().clone()]
    for number in range(_STEPS):
        step(number)
        seen.append(weights().detach().clone())
    return {f"step{n + 1}": b - a for n, (a, b) in enumerate(itertools.pairwise(seen))}


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in parts])


def fully_sharded(
    layout: Layout, patches: Patches, has_groups: bool = False, then: Callable[[], Any] = bool
) -> Run:
    """AdamW under `fully_shard`. Every rank has the same batch, and calls `then` after sharding."""

    def train(shard: Callable[[Any, Any], Any]) -> dict[str, Tensor]:
        model = on_device(nn.Sequential(nn.Linear(8, 4)))
        weight, bias = model.parameters()
        for each in (weight, bias):
            each.data.copy_(drawn(*each.shape))
        groups: Any = [{"params": [weight]}, {"params": [bias], "lr": 0.5, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups if has_groups else [weight, bias], **_ADAMW)
        model, optimizer = shard(model, optimizer)

        def step(number: int) -> None:
            optimizer.zero_grad()
            model(on_device(drawn(number + 1, 8))).square().sum().backward()
            optimizer.step()

        def outputs() -> Tensor:
            with torch.no_grad():
                found: Tensor = model(on_device(torch.eye(8)))
            return found

        return _changes(outputs, step)

    def sharded(model: Any, optimizer: Any) -> Any:
        from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard

        device = model[0].weight.device
        mesh = init_device_mesh(device.type, (layout.dp, 1), mesh_dim_names=("dp", "tp"))
        both = fully_shard(
            model, optimizer, mesh, "dp", tp_dim="tp", zero_dp_strategy="optim", device=device
        )
        then()
        return both

    return compared(lambda: train(sharded), lambda: train(lambda *each: each), layout, patches)


def offloaded(layout: Layout, patches: Patches) -> Run:
    """The second of two weights has no gradient in the second step."""

    def train(build: Callable[[list[Any]], Any]) -> dict[str, Tensor]:
        weights = [nn.Parameter(on_device(drawn(4, size))) for size in (2, 3)]
        optimizer = build(weights)

        def step(number: int) -> None:
            optimizer.zero_grad()
            _joined(weights[: 1 if number == 1 else 2]).square().sum().backward()
            optimizer.step()

        return _changes(lambda: _joined(weights), step)

    def hybrid(weights: list[Any]) -> Any:
        from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

        adam, unpinned = torch.optim.AdamW, {"pin_cpu_grads": False, "pin_cpu_params": False}
        return HybridDeviceOptimizer(weights, 1.0, adam, adam, **unpinned, **_ADAMW)

    def plain(weights: list[Any]) -> Any:
        return torch.optim.AdamW(weights, **_ADAMW)

    return compared(lambda: train(hybrid), lambda: train(plain), layout, patches)


def muon_with_one_query_group(layout: Layout, patches: Patches) -> Run:
    """The fused QKV weight's. One rank's Muon is the reference."""
    job = gpt_job(num_query_groups=1)
    weights = run_patched(lambda: Trainer(job, Layout(), None).step().weights, 1, None)[0]

    def train(where: Layout) -> dict[str, Tensor]:
        trainer = Trainer(job, where, weights)
        settings = {"muon_tp_mode": "duplicated", "muon_fp32_matmul_prec": "highest"}
        if not hasattr(optimizers, "_get_megatron_emerging_optimizer"):
            raise NotImplementedError("this release builds Muon another way")
        config = optimizers.OptimizerConfig(optimizer="muon", lr=0.01, adam_eps=1.0, **settings)
        trainer.optimizer = optimizers.get_megatron_optimizer(
            config, trainer.ddps, use_gloo_process_groups=False
        )
        own = trainer.model.decoder.layers[0].self_attention.linear_qkv.weight

        def whole() -> Tensor:
            dist.all_gather(parts := [torch.empty_like(own) for _ in range(where.tp)], own.data)
            return _joined(parts)

        return _changes(whole, lambda _: trainer.step())

    return compared(lambda: train(layout), lambda: train(Layout()), layout, patches)

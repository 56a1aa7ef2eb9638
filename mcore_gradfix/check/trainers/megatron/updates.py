"""Give Megatron's optimizer drawn gradients in the trainer's own loop, and note the weights."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....frameworks.pytorch import local
from ....harness import wrapped
from ....harness.checkpoints import collect_results_here
from ...updates.trajectory import Leg, LegRecorder, Trajectory, rule_of
from .muon import step_in_plain_torch

_WITH_WHOLE_MATRICES = "duplicated"


def follow(
    leg: Leg, model: Sequence[Any], optimizer: Any, start: Mapping[str, Tensor], flag: str
) -> Trajectory:
    """`start` has the whole weights. `flag` is how the trainer spells `muon_tp_mode`."""
    numbered = {name: torch.arange(each.numel()).view(each.shape) for name, each in start.items()}
    held = [each for each in wrapped.held(model, numbered) if each[1].is_floating_point()]
    trajectory = Trajectory({name: places.flatten().cpu() for name, _, places in held})
    inner, config = [*_torch_optimizers(optimizer)], _config_of(optimizer)
    if not leg.reference:
        trajectory.start, trajectory.rules = start, _rules(held, inner)
    for muon in (each for each in inner if rule_of(each) == "Muon"):
        muon.fp32_matmul_prec = "highest"  # in bf16, its rounding would hide a small fault
        if not leg.reference and type(muon).__name__ == "TensorParallelMuon":
            muon.step = functools.partial(step_in_plain_torch, muon, config)
    if getattr(config, "muon_tp_mode", None) == "blockwise" and _is_split(held, start):
        trajectory.by_design = {"Muon": f"{flag}{_WITH_WHOLE_MATRICES}"}
    recorder, update = LegRecorder(leg, trajectory, config.clip_grad), optimizer.step

    def give_and_update(*args: Any, **kwargs: Any) -> Any:
        """The forward pass has gathered the weights by now."""
        recorder.begin_step({name: local(parameter) for name, parameter, _ in held}, inner)
        for name, parameter, _ in held:
            grad = wrapped.gradient_of(model, parameter) if parameter.requires_grad else None
            if grad is not None:
                grad.copy_(recorder.gradient(name, grad, float(optimizer.get_loss_scale())))
        return update(*args, **kwargs)

    optimizer.step = give_and_update
    collect_results_here()
    return trajectory


def _torch_optimizers(optimizer: Any) -> Iterator[Any]:
    """A rank without a weight to train has a stub."""
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _torch_optimizers(each)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer.optimizer


def _config_of(optimizer: Any) -> Any:
    return getattr(optimizer, "chained_optimizers", [optimizer])[0].config


def _is_split(held: Sequence[tuple[str, Any, Tensor]], start: Mapping[str, Tensor]) -> bool:
    return any(len(places.flatten()) < start[name].numel() for name, _, places in held)


def _rules(held: Sequence[tuple[str, Any, Tensor]], optimizers: Sequence[Any]) -> dict[str, str]:
    """The last optimizer has what no other is found to have, as under the distributed one."""
    owners = {p: each for each in optimizers for g in each.param_groups for p in g["params"]}
    return {
        name: rule_of(owners.get(getattr(p, "main_param", p), optimizers[-1]))
        for name, p, _ in held
        if p.requires_grad
    }

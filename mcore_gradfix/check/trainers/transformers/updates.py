"""Give a `Trainer`'s own optimizer drawn gradients, and note the weights."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ....frameworks.pytorch import local, without_wrappers
from ....harness.transformers.weights import places_in, set_weights
from ...updates.trajectory import SAVED_AFTER, Leg, LegRecorder, Trajectory, rule_of
from .job import Survey


def follow(trainer: Any, leg: Leg, start: Mapping[str, Tensor], survey: Survey) -> str | None:
    """It gives the checkpoint to resume from. The trainer has to accumulate nothing."""
    set_weights(model := trainer.model.float(), start)
    training_step, recorders = trainer.training_step, list[LegRecorder]()

    def step(*args: Any, **kwargs: Any) -> Any:
        named = {
            without_wrappers(n): p for n, p in model.named_parameters() if p.is_floating_point()
        }
        weights, optimizer = _weights(named), _innermost(trainer.optimizer)
        trained = {name: each for name, each in named.items() if each.requires_grad}
        if not recorders:
            trajectory = Trajectory(_places(leg, start, weights), keeps_state=survey.keeps_state)
            if not leg.reference:
                trajectory.start, trajectory.rules = start, _rules(trained, optimizer)
            recorders.append(LegRecorder(leg, trajectory, trainer.args.max_grad_norm))
            if trainer.is_deepspeed_enabled:
                _give_in_backward(recorders[0], trained, optimizer)
        recorders[0].begin_step(weights, [optimizer])
        loss = training_step(*args, **kwargs)
        if not trainer.is_deepspeed_enabled:
            for name, parameter in trained.items():
                parameter.grad = _like(parameter, recorders[0].gradient(name, local(parameter)))
        return loss

    trainer.training_step = step
    return f"{leg.checkpoints}/checkpoint-{SAVED_AFTER}" if leg.resumes else None


def _weights(named: Mapping[str, Any]) -> dict[str, Tensor]:
    gathering: Any = contextlib.nullcontext()
    if partitioned := [each for each in named.values() if hasattr(each, "ds_id")]:
        from deepspeed.runtime.zero import GatheredParameters

        gathering = GatheredParameters(partitioned)
    with gathering:
        return {name: local(each).detach().to("cpu", copy=True) for name, each in named.items()}


def _places(
    leg: Leg, start: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    if leg.resumes:
        return leg.resumes[dist.get_rank()].places
    return {name: places_in(start[name], each) for name, each in weights.items()}


def _innermost(optimizer: Any) -> Any:
    inner = getattr(optimizer, "optimizer", None)
    return optimizer if inner is None else _innermost(inner)


def _rules(trained: Mapping[str, Any], optimizer: Any) -> dict[str, str]:
    """Muon's variants mark the weights that are not left to Adam."""
    rule = rule_of(optimizer)
    marks = {
        n: getattr(p, "use_muon", True) if rule == "Muon" else True for n, p in trained.items()
    }
    return {name: rule if is_marked else "Adam" for name, is_marked in marks.items()}


def _give_in_backward(recorder: LegRecorder, trained: Mapping[str, Any], optimizer: Any) -> None:
    """DeepSpeed takes a gradient's norm, and runs Muon, while it reduces."""
    for name, parameter in trained.items():
        parameter.register_hook(functools.partial(recorder.gradient, name))
    if rule_of(optimizer) == "Muon":
        from ....harness.deepspeed.muon import use_exact_kernels

        use_exact_kernels()


def _like(parameter: Any, grad: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return grad
    shape, stride = parameter.shape, parameter.stride()
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(grad, mesh, placements, shape=shape, stride=stride)

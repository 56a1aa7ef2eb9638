"""The weights of one rank over three steps, and how a trainer's hooks take them down."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...harness.optimizer_state import OptimizerState, state_of
from ..scripts.running import Finished

Tensors = Mapping[str, Tensor]

_NORMS = (0.5, 3.0, 1.5)
"""Of each step's gradient, over the threshold for clipping."""
STEPS = len(_NORMS)
SAVED_AFTER = STEPS - 1
SCHEDULE = 8
"""The length of the run, in steps. It is short, so that each has another learning rate."""


@dataclass
class Trajectory:
    places: Tensors
    """For each weight, where this rank's elements are in the whole, both flattened."""
    weights: list[Tensors] = field(default_factory=list)
    """Those elements before each step, and after the last."""
    state: OptimizerState | None = None
    """Before the last step."""
    loaded: Tensors = field(default_factory=dict)
    """Each weight as the trainer's loader left it, stacked on what one rank's loader gave."""
    rules: Mapping[str, str] = field(default_factory=dict)
    """Of the reference: the kind of optimizer that has each trained weight."""
    start: Tensors = field(default_factory=dict)
    """Of the reference: the whole weights, for the other runs."""
    keeps_state: bool = True
    """Whether the job's checkpoints have the optimizer's state."""
    has_checkpoints: bool = True
    """If its command names none, a resume that fails does not count."""
    by_design: Mapping[str, str] = field(default_factory=dict)
    """For a rule that is meant to depend on the layout, the flag that ends that."""


@dataclass(frozen=True)
class Leg:
    """What one run is to do."""

    reference: Trajectory | None = None
    """Without one, it is the reference, on one rank."""
    checkpoints: Path | None = None
    """Where it saves before the last step, or resumes from."""
    resumes: Sequence[Trajectory] = ()
    """Those of the run that saved, for each rank."""

    @property
    def saves(self) -> bool:
        return self.checkpoints is not None and not self.resumes


def visible(rate: float) -> float:
    """A learning rate whose step outweighs a weight's rounding. Different rates stay different."""
    return float(max(rate, 0) ** 0.25 / 2)


def rule_of(optimizer: Any) -> str:
    name = type(optimizer).__name__
    return next((rule for rule in ("Muon", "Adam") if rule.lower() in name.lower()), name)


class LegRecorder:
    def __init__(self, leg: Leg, trajectory: Trajectory, threshold: float | None) -> None:
        self._trajectory, self._reference = trajectory, leg.reference or trajectory
        self._step = SAVED_AFTER - 1 if leg.resumes else -1
        elements = sum(self._reference.start[name].numel() for name in self._reference.rules)
        self._spread = (threshold or 1.0) / math.sqrt(elements)

    def begin_step(self, weights: Tensors, optimizers: Iterable[Any]) -> None:
        """It ends the run in place of a fourth step."""
        self._step += 1
        copies = {name: w.detach().to("cpu", copy=True).flatten() for name, w in weights.items()}
        self._trajectory.weights.append(copies)
        if self._step == SAVED_AFTER:
            self._trajectory.state = state_of(optimizers)
        if self._step == STEPS:
            raise Finished(self._trajectory)

    def gradient(self, name: str, like: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Of this step. Its values fit any dtype that a gradient may be kept in."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._step}{name}".encode()))
        noise = torch.randn(self._reference.start[name].numel(), generator=generator, device="cpu")
        whole = (_NORMS[self._step] * self._spread * noise).bfloat16()
        return (loss_scale * whole[self._trajectory.places[name]]).view(like.shape).to(like)

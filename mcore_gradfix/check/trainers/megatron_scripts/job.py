"""What one run of a script is to do, and what it learns of the real job on the way."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ....harness.layout import Layout
from ...results import Change, UnjudgedSetting
from ...updates.trajectory import Leg


@dataclasses.dataclass(frozen=True)
class Assignment:
    ranks: int | None
    """Of the real job."""
    bf16: bool
    device: str
    keeps_the_tokenizer: bool = False
    """For a dataset of the script's own that needs it."""
    weights: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    micro_batches: Sequence[Any] = ()
    """Of all DP ranks. The reference draws these and the weights, and every other run gets them."""
    loss: float = 0.0
    """The reference's."""
    leg: Leg | None = None
    """Of a run that judges the optimizer. It has the job's precision, and weights of its own."""

    @property
    def is_the_reference(self) -> bool:
        """Of the gradients."""
        return not self.weights

    @property
    def is_on_one_rank(self) -> bool:
        return not (self.leg.reference if self.leg else self.weights)


@dataclasses.dataclass
class Findings:
    """The real job and the shrunk one, as the settings and the model passed by."""

    real_layout: Layout = dataclasses.field(default_factory=Layout)
    layout: Layout = dataclasses.field(default_factory=Layout)
    accumulation: int = 1
    """A DP rank's micro-batches in a step of the shrunk job."""
    merges_dp: bool = False
    """Whether the loss couples the DP ranks, so that one rank takes their micro-batches as one."""
    real_length: int = 0
    sharding: str = ""
    model_class: str = ""
    has_adapters: bool = False
    is_packed: bool = False
    clips: bool = True
    keeps_state: bool = True
    """Whether its checkpoints have the optimizer's."""
    has_checkpoints: bool = True
    made_up: str = ""
    """Why the script's own data could not be read."""
    micro_batches: list[Any] = dataclasses.field(default_factory=list)
    own_layers: dict[str, str] = dataclasses.field(default_factory=dict)
    shrunk: list[Change] = dataclasses.field(default_factory=list)
    changed: list[Change] = dataclasses.field(default_factory=list)
    unjudged: list[UnjudgedSetting] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

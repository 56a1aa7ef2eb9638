"""What one run of a script is to do, and what it learns of the real job on the way."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....harness.layout import Layout
from ...results import Change
from ...updates.trajectory import Leg

VOCABULARY = 1000


class Batching(enum.Enum):
    WHOLE = "one process takes the step's batch at once, and again from nudged weights"
    APART = "one process takes a step on each micro-batch, and again from nudged weights"
    AS_THE_JOB = "over the job's ranks and accumulation steps"


@dataclasses.dataclass
class Survey:
    """The real job, as its settings and its model passed by."""

    ranks: int | None
    micro_batch: int = 1
    accumulation: int = 1
    tp: int = 1
    ep: int = 1
    sharding: str = ""
    """Such as "FSDP2"."""
    model: str = ""
    model_type: str | None = None
    trainer: str = ""
    has_adapters: bool = False
    keeps_state: bool = True
    """Whether it saves checkpoints that have the optimizer's."""
    is_balanced: bool = False
    """Whether a balancing loss was computed."""
    order: list[int] = dataclasses.field(default_factory=list)
    """In which this rank took its samples."""
    targets: list[int] = dataclasses.field(default_factory=list)
    """The count of each micro-batch's labels, in this run."""
    shrunk: list[Change] = dataclasses.field(default_factory=list)
    changed: dict[str, Change] = dataclasses.field(default_factory=dict)
    left_out: dict[str, None] = dataclasses.field(default_factory=dict)
    unjudged: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """Of the shrunk job."""
        tp = 2 if self.tp > 1 and self.ranks != 1 else 1
        has_replicas = self.tp < self.ranks if self.ranks else self.tp == 1
        return Layout(tp, dp=2 if has_replicas else 1, ep=min(self.ep, 2))

    @property
    def samples(self) -> int:
        """In a step of the shrunk job. It is known before the model is."""
        return min(self.micro_batch, 2) * min(self.accumulation, 2) * (1 if self.ranks == 1 else 2)

    def split(self, data_ranks: int) -> tuple[int, int]:
        """Into the size and the number of a rank's micro-batches."""
        own = self.samples // data_ranks
        size = own if self.accumulation == 1 else min(self.micro_batch, 2)
        return size, own // size


@dataclasses.dataclass(frozen=True)
class Task:
    batching: Batching
    layout: Layout
    """Of the shrunk job, if that is known yet."""
    weights: Mapping[str, Tensor]
    """The reference's. It draws them itself."""
    vocabulary: int | None = VOCABULARY
    """`None` keeps the real one."""
    order: Sequence[int] = ()
    """Of the samples, to have the micro-batches of another run."""
    bf16: bool = False
    """As Trainer has it: the weights stay in fp32, and the forward pass is autocast."""
    device: str = "cpu"
    leg: Leg | None = None
    """Of a run that judges the optimizer."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def is_on_one_process(self) -> bool:
        return self.batching is not Batching.AS_THE_JOB

    def split(self, survey: Survey, data_ranks: int) -> tuple[int, int]:
        if self.leg:
            return survey.split(data_ranks)[0], 1
        if self.batching is Batching.WHOLE:
            return survey.samples, 1
        if self.batching is Batching.APART:
            return survey.split(self.layout.dp)[0], 1
        return survey.split(data_ranks)

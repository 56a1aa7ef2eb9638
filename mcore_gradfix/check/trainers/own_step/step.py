"""The plan of a model under our own training step."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor

from ....compare.step import Step
from ....harness.layout import Layout
from ....harness.trainer import Job, Trainer
from ...options import given_for
from ...results import Description
from ..megatron import BUCKET_SIZE, PACKAGES
from ..one_rank import AgainstOneRank
from .options import RunOptions


class OwnStep(AgainstOneRank):
    def __init__(
        self, job: Job, about: Description, options: RunOptions, packages: Sequence[str] = PACKAGES
    ) -> None:
        ddp = given_for("ddp", options)
        if options.overlap_grad_reduce:
            ddp["bucket_size"] = BUCKET_SIZE
        self._job = dataclasses.replace(job, **given_for("job", options), ddp=ddp)
        self.about, self.packages, self.micro_batches = about, packages, job.micro_batches

    def step(self, layout: Layout, weights: Mapping[str, Tensor] | None) -> Step:
        trainer = Trainer(self._job, layout, weights)
        if trainer.ddp.ddp_config.overlap_grad_reduce:
            trainer.forward_backward()  # Megatron overlaps only from its second step on
        return trainer.step()

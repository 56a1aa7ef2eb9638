"""A model under our own training step, as the subject of a check."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..compare.step import Step
from ..harness.layout import Layout
from ..harness.trainer import Job, Trainer
from .declaration import given_for
from .experiment import BUCKET_SIZE, LOSS_BY_RANK
from .options import RunOptions


class OwnStep:
    def __init__(self, job: Job, layout: Layout, options: RunOptions) -> None:
        ddp = given_for("ddp", options)
        if options.overlap_grad_reduce:
            ddp["bucket_size"] = BUCKET_SIZE
        self._job = dataclasses.replace(job, **given_for("job", options), ddp=ddp)
        self._has_cp = layout.cp > 1
        self.micro_batches = job.micro_batches
        self.warnings: Sequence[str] = ()

    def step(self, layout: Layout, weights: Mapping[str, Tensor] | None) -> Step:
        trainer = Trainer(self._job, layout, weights)
        if self._has_cp and not trainer.model.config.calculate_per_token_loss:
            self.warnings = (LOSS_BY_RANK,)
        if trainer.ddp.ddp_config.overlap_grad_reduce:
            trainer.forward_backward()  # Megatron overlaps only from its second step on
        return trainer.step()

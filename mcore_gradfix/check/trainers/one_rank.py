"""The plan of a trainer that can take its step on any layout, with one rank as the reference."""

import abc
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...compare.diagnosis import Judge
from ...compare.step import Step
from ...harness.calibration import calibrated_judge
from ...harness.layout import Layout
from ...harness.limits import bounded
from ...harness.runs import Patches, Run, run_patched, run_step
from ..experiment import Plan
from ..runs import import_for_later_ranks


class AgainstOneRank(Plan):
    micro_batches: int
    """Of all the DP ranks together."""

    @abc.abstractmethod
    def step(self, layout: Layout, weights: Mapping[str, Tensor] | None) -> Step:
        """On this rank, from one rank's weights. Without any, it draws them."""

    def reference(self, patches: Patches, **limits: Any) -> Judge:
        def on_one_rank() -> tuple[Judge, list[str]]:
            judge = calibrated_judge(self.step, self.about.layout, self.micro_batches)
            return judge, [*sys.modules]

        ((judge, modules),) = run_patched(bounded(on_one_rank), 1, patches, **limits)
        import_for_later_ranks(modules)
        return judge

    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        layout, reference = self.about.layout, judge.reference
        step = bounded(lambda: self.step(layout, reference.weights))
        return run_step(step, layout.world_size, reference, patches, **limits)

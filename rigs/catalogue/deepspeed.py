"""Cases on DeepSpeed. A layout's CP is the size of Ulysses."""

from functools import partial

from mcore_gradfix.harness.layout import Layout

from .. import backports
from ..cases import Case, Gradients, Rig
from ..harms import Harm
from ..suites import DEEPSPEED
from .common import DP2

NEWEST_DEEPSPEED = "deepspeed-0.20.3"

ulysses = partial(Rig, DEEPSPEED, "ulysses.run")

CASES = (
    Case(
        "ulysses_zero0_scale", "ZeRO-0, SP=4†", ulysses(), Layout(cp=4),
        Gradients("*", factor=1 / 4), Harm.FACTOR_ON_ALL,
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
        reads=(("deepspeed.runtime.engine", "DeepSpeedEngine._reduce_non_expert_gradients"),),
    ),
    Case(
        "ulysses_zero3_group", "ZeRO-3, SP=2, DP=2†",
        ulysses(zero=3, zero_config={"reduce_scatter": False}), Layout(cp=2, dp=2),
        Gradients("*"), Harm.WRONG_GRADIENTS,
    ),
    Case(
        "ulysses_zero3_scale", "ZeRO-3, SP=4†", ulysses(zero=3), Layout(cp=4),
        Gradients("*", factor=1 / 4), Harm.FACTOR_ON_ALL,
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
    ),
    Case(
        "sparse_predivide", "ZeRO-0, DP=2, a factor of 4†",
        ulysses(sparse=True, config={"gradient_predivide_factor": 4.0}), DP2,
        Gradients("embedding.weight", factor=4), Harm.FACTOR_ON_SOME,
        backport=backports.sparse_not_predivided, state_with_the_fix="not_needed",
    ),
)  # fmt: skip

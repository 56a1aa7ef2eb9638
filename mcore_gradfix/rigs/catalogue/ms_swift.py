"""Cases on ms-swift's own code."""

from functools import partial

from ...harness.layout import Layout
from ..backports import ms_swift as backports
from ..cases import Case, Crash, Gradients, Rig
from ..suites import SWIFT
from .common import CP2

across_cp = partial(Rig, SWIFT, "swift_losses.across_cp")
infonce = partial(Rig, SWIFT, "swift_losses.infonce")
token_mean = partial(Rig, SWIFT, "swift_losses.token_mean")

CASES = (
    Case(
        "gkd_vocab_shards", "GKD's loss, a larger teacher, TP=4†",
        Rig(SWIFT, "swift_losses.gkd", student=16, teacher=24), Layout(4), Gradients("*"),
        backport=backports.gkd_gathers_the_vocabularies, state_with_the_fix="unsupported",
    ),
    Case(
        "gkd_vocab_shards", "The same with a smaller teacher, TP=2†",
        Rig(SWIFT, "swift_losses.gkd", student=24, teacher=16), Layout(2), Gradients("*"),
        variant="smaller",
    ),
    Case(
        "log_softmax_tp_grad", "GRPO's log-probabilities, TP=2†", Rig(SWIFT, "swift_losses.grpo"),
        Layout(2), Gradients("*"),
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0",
    ),
    Case(
        "gkd_cp_loss", "GKD's loss, CP=2†", across_cp(kind="gkd_trainer", prompt=1), CP2,
        Gradients("*", factor=1 / 2),
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0", state_with_the_fix="not_needed",
    ),
    Case(
        "gkd_cp_loss", "The same with no target on a rank†",
        across_cp(kind="gkd_trainer", prompt=4), CP2,
        Crash("does not require grad"), variant="empty", faulty_on="swift-4.5.2",
    ),
    Case(
        "cp_mean_loss", "SFT's loss, CP=2†", across_cp(kind="trainer", prompt=1), CP2,
        Gradients("*"), variant="swift",
    ),
    Case(
        "infonce_dp_batch", "InfoNCE's loss, DP=2†", infonce(per_token=False), Layout(dp=2),
        Gradients("*"),
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0", state_with_the_fix="not_needed",
    ),
    Case(
        "infonce_dp_batch", "The same with per-token loss, DP=3†", infonce(per_token=True),
        Layout(dp=3), Gradients("*"), variant="per_token",
        faulty_on="swift-4.5.2",
    ),
    Case(
        "dapo_micro_batches", "DAPO's loss, two micro-batches, DP=2†", token_mean(kind="dapo"),
        Layout(dp=2), Gradients("*", factor=1 / 2),
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0", state_with_the_fix="not_needed",
    ),
    Case(
        "dapo_micro_batches", "CISPO's loss, four micro-batches†", token_mean(kind="cispo"),
        Layout(), Gradients("*", factor=1 / 4), variant="cispo",
        faulty_on="swift-4.5.2",
    ),
)  # fmt: skip

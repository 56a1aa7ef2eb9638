"""Cases on ms-swift's own code."""

from mcore_gradfix.harness.layout import Layout

from ..cases import Case, Gradients, Rig
from ..harms import Harm
from ..suites import SWIFT

CASES = (
    Case(
        "gkd_vocab_shards", "GKD's loss, a larger teacher, TP=4†",
        Rig(SWIFT, "swift_losses.gkd", student=16, teacher=24), Layout(4), Gradients("*"),
        Harm.WRONG_GRADIENTS,
    ),
    Case(
        "gkd_vocab_shards", "The same with a smaller teacher, TP=2†",
        Rig(SWIFT, "swift_losses.gkd", student=24, teacher=16), Layout(2), Gradients("*"),
        Harm.WRONG_GRADIENTS, variant="smaller",
    ),
    Case(
        "log_softmax_tp_grad", "GRPO's log-probabilities, TP=2†", Rig(SWIFT, "swift_losses.grpo"),
        Layout(2), Gradients("*"), Harm.WRONG_GRADIENTS,
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0",
    ),
)  # fmt: skip

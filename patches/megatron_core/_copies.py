"""One answer for a function of megatron-core's, and the copies that other packages keep of it."""

from mcore_gradfix.patching import Examination
from mcore_gradfix.patching.examination import Answer


def gravest(*findings: Examination) -> Examination:
    """The patch has to act if any is faulty, and then asks about the one that each job calls."""
    order = (Answer.FAULTY, Answer.UNKNOWN, Answer.FIXED)
    return min(findings, key=lambda finding: order.index(finding.answer))

"""One answer for a function of megatron-core's, and the copies that other packages keep of it."""

from mcore_gradfix.patching import Finding
from mcore_gradfix.patching.finding import Answer


def gravest(*findings: Finding) -> Finding:
    """The patch has to act if any is faulty, and then asks about the one that each job calls."""
    order = (Answer.FAULTY, Answer.UNKNOWN, Answer.FIXED)
    return min(findings, key=lambda finding: order.index(finding.answer))

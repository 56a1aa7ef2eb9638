"""Tell the tensors that rounding hits hardest from those that are wrong, below fp32.

In a deep model in bf16 a few gradients move several times as far as most, and in an MoE model
rounding sends some tokens to other experts. A fixed limit would raise false alarms there, or else
be blind everywhere. So these tensors are neither passed nor failed, but named as not judged.

Replicas that disagree always count as wrong. The limits rest on SmolLM2-135M and a random MoE.
"""

import dataclasses
import re
import statistics
from collections.abc import Sequence

from .judge import Verdict
from .tolerance import MOST, Tolerance

# Times the lower quartile of the errors. The worst seen in a trained model were 4.3 and 3.2.
_MAY_TURN, _MAY_SCALE = 8, 5
_ROUTED = re.compile(r"\b(local_)?experts\b|\brouter\b|\bgate\.|\bwg\.")
_BEFORE_THE_ROUTER = re.compile("pre_mlp_layernorm|post_attention_layernorm")


def set_aside(verdicts: list[Verdict], allowed: Tolerance) -> list[Verdict]:
    """Only if most of the gradients match: a fault that reaches them all is no outlier."""
    errors = [v.measure.error for v in verdicts if not v.why_unjudged and any(v.norms)]
    if allowed.dtype == "fp32" or len(errors) < 4 or statistics.median(errors) > allowed.error:
        return verdicts
    quartile = statistics.quantiles(errors)[0]
    has_experts = any(_ROUTED.search(each.measure.tensor) for each in verdicts)

    def revised(verdict: Verdict) -> Verdict:
        found, name = verdict.measure, verdict.measure.tensor
        if found.ok or verdict.rounding == "cannot":
            return verdict
        if verdict.rounding == "may scale":
            off, limit = abs(found.ratio - 1), _MAY_SCALE * quartile
        elif has_experts and (_ROUTED.search(name) or _BEFORE_THE_ROUTER.search(name)):
            off, limit = found.error, min(MOST, 4 * allowed.error)
        else:
            off, limit = found.error, min(MOST, _MAY_TURN * quartile)
        if not off <= limit:
            return verdict
        why = f"off by up to {limit:.0%}, which rounding in {allowed.dtype} can do in this model"
        measure = dataclasses.replace(found, diagnosis=None, wrong_tensors=0)
        return Verdict(measure, None, why, verdict.norms)

    return [*map(revised, verdicts)]


def may_be_routing(verdicts: Sequence[Verdict], allowed: Tolerance) -> bool:
    wrong = [each for each in verdicts if not each.measure.ok]
    return (
        allowed.dtype != "fp32"
        and any(_ROUTED.search(each.measure.tensor) for each in wrong)
        and not any(each.sign == "replicas" for each in wrong)
        and any(each.sign == "direction" for each in wrong)
    )

"""What a report means for the job: how bad its faults are, and what to do next."""

from collections import defaultdict

from ..compare.output import TURN_ON
from ..compare.rows import FORWARD_DIFFERS
from ..patches import discover
from ..patching import Harm
from ..patching.variables import NAME_LISTS, variable_for
from .results import BY_DESIGN, Results

_UPSTREAM = {
    "ms-swift": "https://github.com/modelscope/ms-swift/issues",
    "mcore-bridge": "https://github.com/modelscope/mcore-bridge/issues",
    "megatron-bridge": "https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues",
    "megatron-core": "https://github.com/NVIDIA/Megatron-LM/issues",
    "deepspeed": "https://github.com/deepspeedai/DeepSpeed/issues",
    "trl": "https://github.com/huggingface/trl/issues",
    "accelerate": "https://github.com/huggingface/transformers/issues",
}
_SUMMED_OVER_TP = (
    "Under sequence parallelism, Megatron sums a replicated weight's gradient over TP only if the "
    "weight has `sequence_parallel = True`"
)


def harms(report: Results) -> dict[Harm, list[str]]:
    """Of the unpatched run, worst first, each with the patches that mend it."""
    has_drifted: dict[str, bool] = defaultdict(bool)
    for row in report.rows:
        for fix in row.fixes:
            has_drifted[fix.patch] |= bool(row.unpatched and not row.unpatched.replicas_agree)
    has_drifted |= {fix.patch: False for fix in report.ignored_settings}
    found = defaultdict(list)
    if report.outcome("unpatched") == "crashes" and report.crash:
        found[Harm.CRASH] = [*report.crash.fixed_by]
    for patch in (each for each in discover() if each.name in has_drifted):
        seen = {Harm.CRASH: False, Harm.DRIFT: has_drifted[patch.name]}
        kinds = [harm for harm in patch.harms if seen.get(harm, True)] or [*patch.harms]
        found[min(kinds, key=[*Harm].index)].append(patch.name)
    if not found and (wrong := report.wrong_rows("unpatched")):  # no one patch is the cause
        agree = all(row.unpatched.replicas_agree for row in wrong if row.unpatched)
        kind = Harm.WRONG_GRADIENTS if agree else Harm.DRIFT
        kind = Harm.WRONG_UPDATE if all(row in report.updates for row in wrong) else kind
        found[Harm.WRONG_NORM if wrong == [report.grad_norm] else kind] = []
    return {harm: found[harm] for harm in Harm if harm in found}


def own_layers(report: Results) -> dict[str, str]:
    """The user's own that have a wrong gradient in the patched run, each with one such tensor."""
    found = (row.patched for row in report.wrong_rows("patched") if row.patched)
    causes = (each for each in found if each.diagnosis != FORWARD_DIFFERS)
    return {report.own_layers[m.tensor]: m.tensor for m in causes if m.tensor in report.own_layers}


def flag_for_one_ranks_updates(report: Results) -> str | None:
    """If all that is wrong in the patched run is a dependence on the layout that is intended."""
    why = [str(row.patched.diagnosis) for row in report.wrong_rows("patched") if row.patched]
    is_intended = why and all(each.startswith(BY_DESIGN) for each in why)
    return why[0].removeprefix(f"{BY_DESIGN} ") if is_intended else None


def next_step(report: Results) -> str:
    if flag := flag_for_one_ranks_updates(report):
        first = "turn the patches on with MCORE_GRADFIX=1, and " * any(r.fixes for r in report.rows)
        return f"{first}pass {flag} for the updates of one rank, or keep this layout for good"
    if report.outcome("patched") != "matches":
        if layers := own_layers(report):
            is_unsummed = any(
                row.patched and row.patched.diagnosis == "never reduced across TP"
                for row in report.gradients
            )
            return f"do not train this way. Look at your own {' and '.join(layers)}" + (
                f". {_SUMMED_OVER_TP}" if is_unsummed and report.layout.sp else ""
            )
        if report.own_layers:
            layers = dict.fromkeys(report.own_layers.values(), "")
            return f"do not train this way. First rule out your own {' and '.join(layers)}"
        trackers = " or ".join(url for name, url in _UPSTREAM.items() if name in report.versions)
        config = report.wording.config
        if report.outcome("unpatched") == "matches":
            return f"leave the patches off, and send us this output and {config}"
        return f"do not train this way. Report this output and {config} at {trackers}"
    is_affected = report.outcome("unpatched") != "matches"
    if report.unjudged:
        first = "turn the patches on with MCORE_GRADFIX=1. Then " * is_affected
        return first + report.unjudged[0].how_to_settle
    if not is_affected:
        return "nothing. Check again when the job or a release changes"
    chosen = report.settings.get("patches") or {}
    variables = [
        f"{variable_for(name)}={names if isinstance(names, str) else ','.join(names)}"
        for name in NAME_LISTS
        if (names := chosen.get(name))
    ]
    return (
        f"turn these patches on: MCORE_GRADFIX=1 {' '.join(variables)} COMMAND"
        if variables
        else TURN_ON
    )

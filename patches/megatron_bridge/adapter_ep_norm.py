"""Count an adapter that all experts share once in the gradient norm, not once for each EP rank.

The norm takes whatever lies among the experts from every EP rank. The copies on all but the first
get Megatron's mark for a copy of another rank's parameter, as a tied embedding's has.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.optimizers import copy_tag_to_optimizers
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    faulty,
    require_as_measured,
)

from ._adapters import BUILDING, PACKAGE, UTILS, is_first_time, on_wrapping, shared_by_experts


def _examine() -> Examination:
    require_as_measured(UTILS, BUILDING)
    return faulty("the copies of an adapter that experts share are built as experts are")


def _mend(context: Context, root: Any) -> None:
    marked = set()
    for _, factor, group in shared_by_experts(root):
        if group.size() == 1:
            continue
        if getattr(factor.weight, "shared", False) != (group.rank() > 0):
            factor.weight.shared = group.rank() > 0
            marked.add(factor.weight)
        if is_first_time(factor, "counted"):
            context.changed(f"counted in the gradient norm once, not {group.size()} times", 1)
    copy_tag_to_optimizers(marked, "shared")


PATCH = Patch(
    name="adapter_ep_norm",
    fault="The gradient norm counts an adapter that all experts share EP times",
    trigger="Megatron-Bridge's default LoRA on experts with EP > 1",
    symptom=Symptom(("norm",), needs=("EP",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(on_wrapping(_mend),),
    fix_model=_mend,
)

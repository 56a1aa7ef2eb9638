"""The layouts and the stacks of the sweep, and what was saved from them.

Some model types are left out. `deepseek_v4`, `deepseek_v41` and `glm5_next` need features that
megatron-core 0.19.2 lacks, and mcore-bridge cannot build `muse_glimmer` without its vision tower.
`nemotron_h` needs megatron-core 0.18, and `qwen3_emb` has an embedding head.
"""

from collections.abc import Iterable
from typing import Any

from mcore_gradfix.check import Layout
from stacks import BASE

from .. import results

Verdict = dict[str, Any]

# Each stack runs only what the earlier ones could not. Its mark goes into the table.
STACKS = {BASE: "", "transformers-5.12.1": "‡", "bridge-1.6.5-mcore-0.19.2": "†"}
# Each column has a layout for dense models, and one for those with experts.
COLUMNS = {
    "TP+SP": (Layout(tp=2, sp=True), Layout(tp=2, sp=True)),
    "TP, ETP": (Layout(tp=2), Layout(tp=2, sp=True, etp=2)),
    "DP, EP": (Layout(dp=2), Layout(dp=2, ep=2)),
    "PP+VPP": (Layout(pp=2, vpp=2), Layout(pp=2, vpp=2)),
    "CP": (Layout(cp=2), Layout(cp=2)),
}
TUNINGS = {"full": False, "LoRA": True}
AGAINST = "transformers"


def judged(stacks: Iterable[str] = STACKS) -> dict[tuple[str, str], Verdict]:
    """By model type and case, the saved verdicts of the cases that could run."""
    return {
        (model_type, name): verdict | {"stack": stack}
        for stack in stacks
        for model_type, row in results.load(f"sweep/{stack}").figures.items()
        for name, verdict in row.items()
        if "error" not in verdict
    }

"""The catalogue's silent faults, by the process that can run them. It imports no framework."""

from mcore_gradfix.rigs.cases import Case, Crash
from mcore_gradfix.rigs.catalogue import CASES
from mcore_gradfix.rigs.suites import TRAINER

_COMPARED = (c for c in CASES if not c.suite.not_measured and c.suite is not TRAINER)
SILENT = [case for case in _COMPARED if not isinstance(case.wrong, Crash)]

KNOWN_TO_THE_FIRST_TOOLS = frozenset(
    """
    average_in_collective bailing_cp_attention dsa_indexer expert_dp_group fsdp_grad_groups
    gdn_out_norm_sum gdn_tp_average gemma4_norm_tp_average grad_norm_shards lora_tp_sync
    moe_aux_loss_tokens moe_global_aux_loss_dp moe_z_loss_tokens mtp_cp_embedding_grad
    mtp_cp_positions mtp_loss_tokens ple_tp_average qsa_packed_blocks sink_cp_grad
    torch_fsdp2_per_token
    """.split()  # noqa: SIM905
)
"""Megatron's patches in the release that brought the guard and `check`."""


def by_process() -> dict[tuple[str, str], list[Case]]:
    """By suite and stack."""
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in SILENT:
        groups.setdefault((case.suite.name, case.faulty_stack), []).append(case)
    return groups


def result_name(suite: str, stack: str) -> str:
    return f"peers/{suite}/{stack}"

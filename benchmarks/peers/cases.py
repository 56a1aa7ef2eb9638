"""The jobs that every tool is given: each fault alone, the same job patched, and sound ones."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mcore_gradfix.check import Layout

# Every layout has DP replicas, or the hash check would have nothing to compare.
DP, TP, CP = Layout(dp=2), Layout(tp=2, dp=2), Layout(cp=2, dp=2)
SP, EP = Layout(tp=2, sp=True, dp=2), Layout(tp=2, sp=True, ep=2, dp=2)


@dataclass(frozen=True)
class Setup:
    """A model of `rigs.tiny` on a layout."""

    title: str
    model_type: str
    layout: Layout
    lora: bool = False
    packed: bool = False
    bf16_with_dropout: bool = False
    distributed_optimizer: bool = False
    """Off by default: it gathers the weights over DP, which would hide drift from the peers."""
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return f"{self.title}, {self.layout}"


@dataclass(frozen=True)
class Case:
    setup: Setup
    fault: str | None = None
    """What goes wrong, or `None` for a sound job."""
    skip: tuple[str, ...] = ()
    flips_a_bit: bool = False


_DENSE = Setup("Qwen3", "qwen3", DP)
_GDN = Setup("Qwen3.5", "qwen3_5", SP)
_MOE = Setup("Qwen3-MoE", "qwen3_moe", SP, config={"moe_aux_loss_coeff": 0.1})
_SINKS = {"softmax_type": "learnable", "cp_comm_type": "a2a"}

_UPSTREAM = {
    "ple_tp_average": ("counted TP times", Setup("Qwen4-Exp", "qwen4_exp", EP)),
    "gdn_tp_average": ("counted TP times", _GDN),
    "lora_tp_sync": ("never reduced", Setup("DeepSeek-V3 with LoRA", "deepseek_v3", EP, lora=True)),
    "gdn_out_norm_sum": ("never reduced", dataclasses.replace(_GDN, layout=TP)),
    "expert_dp_group": ("never reduced", _MOE),
    "grad_norm_shards": ("wrong gradient norm", _GDN),
    "moe_aux_loss_tokens": ("wrong loss scale", _MOE),
    "mtp_loss_tokens": (
        "wrong loss scale",
        Setup("Qwen3 with MTP", "qwen3", CP, config={"mtp_num_layers": 1}),
    ),
    "sink_cp_grad": ("counted CP times", Setup("Qwen3 with sinks", "qwen3", CP, config=_SINKS)),
    "qsa_packed_blocks": (
        "wrong on one rank too",
        Setup("Qwen4-Exp, packed", "qwen4_exp", DP, packed=True),
    ),
}


def cases() -> Iterator[Case]:
    faults = [Case(setup, fault, (patch,)) for patch, (fault, setup) in _UPSTREAM.items()]
    # What the hash check is made for. No upstream fault that we know of does this under DDP.
    faults.append(Case(_DENSE, "one bit flipped in one DP replica", flips_a_bit=True))
    yield from faults
    yield from (Case(setup) for setup in dict.fromkeys(case.setup for case in faults))
    title = "Qwen3 in bf16, dropout, distributed optimizer"
    yield Case(Setup(title, "qwen3", SP, bf16_with_dropout=True, distributed_optimizer=True))
    # A tool that only noticed which patches are off would raise an alarm here.
    yield Case(Setup("Qwen3.5 with those ten patches off", "qwen3_5", DP), skip=(*_UPSTREAM,))

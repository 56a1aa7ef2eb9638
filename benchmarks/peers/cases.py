"""The jobs that every tool is given: each fault alone, the same job patched, and sound ones."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from mcore_gradfix.check import Layout

# Every layout has DP replicas, or the hash check would have nothing to compare.
DP, TP, CP = Layout(dp=2), Layout(tp=2, dp=2), Layout(cp=2, dp=2)
SP, EP = Layout(tp=2, sp=True, dp=2), Layout(tp=2, sp=True, ep=2, dp=2)


@dataclass(frozen=True)
class Setup:
    """A model of `rigs.models` on a layout."""

    title: str
    model: str
    layout: Layout
    lora: bool = False
    packed: bool = False
    bf16_with_dropout: bool = False
    distributed_optimizer: bool = False
    """Off by default: it gathers the weights over DP, which would hide drift from the peers."""

    def __str__(self) -> str:
        return f"{self.title}, {self.layout}"


@dataclass(frozen=True)
class Case:
    setup: Setup
    fault: str | None = None
    """What goes wrong, or `None` for a sound job."""
    skip: tuple[str, ...] = ()
    flips_a_bit: bool = False


_DENSE = Setup("Qwen3", "dense", DP)
_GDN = Setup("Qwen3.5", "gated delta net", SP)
_MOE = Setup("Qwen3-MoE", "MoE, no z-loss", SP)

_UPSTREAM = {
    "ple_tp_average": ("counted TP times", Setup("Qwen4-Exp", "plain PLE", EP)),
    "gdn_tp_average": ("counted TP times", _GDN),
    "lora_tp_sync": ("never reduced", Setup("DeepSeek-V3 with LoRA", "plain MLA", EP, lora=True)),
    "gdn_out_norm_sum": ("never reduced", dataclasses.replace(_GDN, layout=TP)),
    "expert_dp_group": ("never reduced", _MOE),
    "grad_norm_shards": ("wrong gradient norm", _GDN),
    "moe_aux_loss_tokens": ("wrong loss scale", _MOE),
    "mtp_loss_tokens": ("wrong loss scale", Setup("Qwen3 with MTP", "MTP", CP)),
    "sink_cp_grad": ("counted CP times", Setup("Qwen3 with sinks", "sinks", CP)),
    "qsa_packed_blocks": (
        "wrong on one rank too",
        Setup("Qwen4-Exp, packed", "plain PLE", DP, packed=True),
    ),
}


def cases() -> Iterator[Case]:
    faults = [Case(setup, fault, (patch,)) for patch, (fault, setup) in _UPSTREAM.items()]
    # What the hash check is made for. No upstream fault that we know of does this under DDP.
    faults.append(Case(_DENSE, "one bit flipped in one DP replica", flips_a_bit=True))
    yield from faults
    yield from (Case(setup) for setup in dict.fromkeys(case.setup for case in faults))
    title = "Qwen3 in bf16, dropout, distributed optimizer"
    yield Case(Setup(title, "dense", SP, bf16_with_dropout=True, distributed_optimizer=True))
    # A tool that only noticed which patches are off would raise an alarm here.
    yield Case(
        Setup("Qwen3.5 with those ten patches off", "gated delta net", DP), skip=(*_UPSTREAM,)
    )

"""The jobs that are trained."""

from dataclasses import dataclass

from mcore_gradfix.check import Layout


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    layout: Layout
    lora: bool = False

    @property
    def learning_rate(self) -> float:
        return 3e-3 if self.lora else 1e-3


CLIP = 1.0  # Megatron's default, and ms-swift's
CASES = {
    "ple": Case("PLE", "plain PLE", Layout(tp=2, sp=True, ep=2)),
    "gdn-lora": Case("Gated delta net, LoRA", "gated delta net", Layout(tp=2, sp=True), lora=True),
    "moe-ep1": Case("MoE at EP=1", "plain MoE", Layout(tp=2, sp=True)),
    "mla-lora": Case("MLA, LoRA", "plain MLA", Layout(tp=2, sp=True, ep=2), lora=True),
}
# The control is one rank again, from weights that differ by rounding. Training magnifies that.
RUNS = ONE_RANK, UNPATCHED, PATCHED, CONTROL = "one rank", "unpatched", "patched", "control"

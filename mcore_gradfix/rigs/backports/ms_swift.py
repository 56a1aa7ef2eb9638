"""Fixes for the cases on ms-swift."""

from ...patching import target
from ..rewriting import edit, replace


def gkd_gathers_the_vocabularies() -> None:
    line = "s_logits, t_logits = _align_vocab(s_logits, t_logits)"
    on_whole_ones = (
        "from megatron.core import tensor_parallel as tp",
        "whole = map(tp.gather_from_tensor_model_parallel_region, (s_logits, t_logits))",
        "aligned = _align_vocab(*whole)",
        "s_logits, t_logits = map(tp.scatter_to_tensor_model_parallel_region, aligned)",
    )
    module = "swift.rlhf_trainers.gkd_loss"
    edit(module, "gkd_loss", {line: "\n".join(on_whole_ones)})
    replace("swift.megatron.trainers.gkd_trainer", "gkd_loss", target(module, "gkd_loss"))

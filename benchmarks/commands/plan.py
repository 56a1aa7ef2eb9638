"""The jobs: few, yet any two settings that can go together do so in one of them."""

import functools
import itertools
import math
import random
from typing import NamedTuple

from mcore_gradfix.rigs.pairs import covering

STACKS = {"swift-4.4.0-bridge-1.6.3": "Oldest", "swift-4.6.0-mcore-0.19.2": "Newest"}
_MAX_RANKS = 4

TRAINERS = {
    "sft": "sft",
    "pt": "pt",
    "seq_cls": "sft --task_type seq_cls --num_labels 3",
    "embedding": "sft --task_type embedding --loss_type infonce",
    "reranker": "sft --task_type generative_reranker --loss_type pointwise_reranker",
    "dpo": "rlhf --rlhf_type dpo",
    "kto": "rlhf --rlhf_type kto",
    "rm": "rlhf --rlhf_type rm",
    "grpo": "rlhf --rlhf_type grpo --reward_funcs accuracy --use_vllm true --vllm_mode server",
    "gkd": "rlhf --rlhf_type gkd --teacher_model {teacher}",
}
_TOWERS = "--freeze_vit false --freeze_aligner false"
_ROUTER = "--moe_aux_loss_coeff 1e-3"
FAMILIES = {
    "text": ("qwen3", ""),
    "MoE": ("qwen3_moe", _ROUTER),
    "hybrid": ("qwen3_5", "--language_model_only true"),
    "vision": ("qwen3_vl", _TOWERS),
    "audio": ("qwen3_omni_moe", f"{_TOWERS} {_ROUTER}"),
}
_WITH_EXPERTS = ("MoE", "audio")
_TUNINGS = {"full": "--tuner_type full", "LoRA": "--tuner_type lora"}
_BATCHES = {
    "padded": "--padding_free false",
    "padding-free": "--padding_free true",
    "packed": "--packing true --max_length 8192",
}
_TP = {
    "": "",
    "TP": "--tensor_model_parallel_size 2",
    "TP+SP": "--tensor_model_parallel_size 2 --sequence_parallel true",
}
_PP, _CP, _EP = (
    {"": "", name: f"--{flag}_parallel_size 2"}
    for name, flag in (("PP", "pipeline_model"), ("CP", "context"), ("EP", "expert_model"))
)


class Job(NamedTuple):
    trainer: str
    family: str
    tuning: str
    batches: str
    tp: str
    pp: str
    cp: str
    ep: str
    option: str = ""
    """Further flags, or a variable."""

    @property
    def name(self) -> str:
        return " ".join(filter(None, self))

    @property
    def ranks(self) -> int:
        """What no other axis takes is data parallelism."""
        in_a_stage = max(math.prod(2 for axis in (self.tp, self.cp) if axis), 2 if self.ep else 1)
        return max(in_a_stage * (2 if self.pp else 1), 2)

    @property
    def words(self) -> str:
        tables = (_TUNINGS, _BATCHES, _TP, _PP, _CP, _EP)
        flags = (table[value] for table, value in zip(tables, self[2:], strict=False))
        words = " ".join((TRAINERS[self.trainer], FAMILIES[self.family][1], *flags))
        if self.has_a_variable:
            return f"{self.option} megatron {words}"
        return f"megatron {words} {self.option}"

    @property
    def has_a_variable(self) -> bool:
        return "=" in self.option

    @property
    def can_run(self) -> bool:
        """Megatron refuses experts under TP without SP, and EP without experts."""
        is_refused = self.tp == "TP" if self.family in _WITH_EXPERTS else self.ep
        return self.ranks <= _MAX_RANKS and not is_refused


_PACKED_ROLLOUTS = (
    Job("grpo", "text", "LoRA", "packed", "TP+SP", "", "", ""),
    Job("gkd", "text", "LoRA", "packed", "", "", "CP", ""),
)
"""Few pack what they generate, so these pairs get the smallest jobs."""
_OTHER_LOSSES = {
    "sft": ("--enable_dft_loss true", "--calculate_per_token_loss false", "--mtp_num_layers 1"),
    "embedding": ("--loss_type cosine_similarity",),
    "reranker": ("--loss_type listwise_reranker",),
    "dpo": ("--rpo_alpha 1", "--loss_type ipo"),
    "grpo": (
        *("--loss_type bnpo", "--loss_type dr_grpo", "--loss_type dapo"),
        *("--importance_sampling_level sequence", "--top_entropy_quantile 0.5"),
    ),
    "gkd": ("--sft_alpha 0.5", "--gkd_logits_topk 8"),
}


def jobs() -> list[Job]:
    """Those for the pairs, each trainer under DP, and then some whose options choose other code."""
    under_dp = {
        name: Job(name, "text", "full", "padding-free", "", "", "", "") for name in TRAINERS
    }
    losses = [
        under_dp[trainer]._replace(tp=tp, cp=cp, option=option)
        for trainer, options in _OTHER_LOSSES.items()
        for option in options
        for tp, cp in (("TP+SP", "CP"), ("", ""))
    ]
    in_transformers = [
        Job("sft", "hybrid", tuning, "padded", "TP+SP", "", "", "", "USE_MCORE_GDN=0")
        for tuning in _TUNINGS
    ]
    return [*_pairwise(), *_PACKED_ROLLOUTS, *under_dp.values(), *losses, *in_transformers]


@functools.cache
def _pairwise() -> list[Job]:
    every = itertools.product(TRAINERS, FAMILIES, _TUNINGS, _BATCHES, _TP, _PP, _CP, _EP)
    candidates = [job for job in itertools.starmap(Job, every) if job.can_run]
    apart = {(job.trainer, job.batches) for job in _PACKED_ROLLOUTS}
    candidates = [job for job in candidates if (job.trainer, job.batches) not in apart]
    random.Random(0).shuffle(candidates)
    chosen = itertools.starmap(Job, covering(job[:-1] for job in candidates))
    return sorted(chosen, key=lambda job: ([*TRAINERS].index(job.trainer), job))

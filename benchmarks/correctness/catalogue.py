"""What is measured, and on which stacks. It imports no framework."""

from dataclasses import dataclass

from mcore_gradfix import check
from rigs.stacks import BASE, starting_with

TP_SIZES = (2, 4, 8)
ULYSSES_STEPS, ULYSSES_STACK = "correctness/ulysses_steps", "deepspeed-0.14.2"
_NO_XTUNER = "XTuner v1 is not on PyPI, so no stack can install it"
NOT_MEASURED = {"xtuner_fp32_reduce": _NO_XTUNER, "xtuner_global_aux_loss": _NO_XTUNER}


@dataclass(frozen=True)
class Case:
    patch: str
    title: str
    variant: str = ""
    """Tells a patch's second case from its first."""
    grows: bool = False
    """It takes a TP size, and the base stack runs it at each of `TP_SIZES`."""
    crash: str | None = None
    """The error that a release may raise here. Any other one ends the benchmark."""

    @property
    def name(self) -> str:
        """Of its function in the suite's module, and of its figures in the JSON."""
        return f"{self.patch}_{self.variant}" if self.variant else self.patch


@dataclass(frozen=True)
class Suite:
    """Cases that can share a process. Importing mcore-bridge rewrites parts of megatron-core."""

    name: str
    stacks: list[str]
    """`A+B` is stack A with B ahead of it on the path."""
    packages: tuple[str, ...]
    """Those whose versions tell its stacks apart."""
    preload: tuple[str, ...]
    """For the CPU stack. DeepSpeed has an accelerator of its own, and needs none."""
    cases: tuple[Case, ...]

    def result(self, stack: str) -> str:
        return f"correctness/{self.name}/{stack}"


_BRIDGE_STACKS, _BRIDGE_PACKAGES = starting_with("bridge-"), ("mcore-bridge", "megatron-core")
BRIDGE = Suite(
    "bridge",
    _BRIDGE_STACKS,
    _BRIDGE_PACKAGES,
    check.STACK,
    (
        Case("ple_tp_average", "Qwen4-Exp, TP=2+SP", grows=True),
        Case("lora_tp_sync", "Qwen4-Exp with LoRA, TP=2+SP", grows=True),
        Case("gdn_tp_average", "Qwen3.5, TP=2+SP", grows=True),
        Case("lora_npu_widths", "Qwen3, row layers, TP=2+SP‡", crash="GEMM not possible"),
        Case(
            "lora_npu_widths",
            "DeepSeek-V3, a column layer, TP=2+SP‡",
            "column",
            crash="must match the size",
        ),
        Case(
            "lora_npu_fused_norm",
            "Qwen3, all linear layers, TP=2+SP‡",
            crash="to expose post-norm activations",
        ),
        Case("tied_embedding_stages", "Qwen3 with LoRA and a saved embedding, PP=2", crash="hang"),
        Case("qsa_packed_blocks", "The layer on three packed sequences†"),
        Case("bailing_cp_attention", "Bailing hybrid with LoRA, CP=2"),
        Case("mtp_cp_embedding_grad", "Qwen3-VL with MTP, CP=2"),
        Case("mtp_cp_positions", "Qwen3 with MTP, CP=2"),
        Case("mtp_loss_tokens", "Qwen3, MTP's per-token loss alone, CP=2"),
    ),
)
GEMMA4 = Suite(
    "gemma4",
    [f"{stack}+{older}" for stack in _BRIDGE_STACKS for older in starting_with("transformers-")],
    _BRIDGE_PACKAGES,
    check.STACK,
    (Case("gemma4_norm_tp_average", "Gemma 4, TP=2+SP"),),
)
CORE = Suite(
    "core",
    [*starting_with("bridge-1.6.5-"), *starting_with("mcore-")],
    ("megatron-core",),
    (*check.MEGATRON, "peft"),
    (
        Case("expert_dp_group", "MoE GPT, TP=2+SP, EP=1", grows=True),
        Case("grad_norm_shards", "GPT without `perform_initialization`, TP=2+SP", grows=True),
        Case("grad_norm_shards", "GPT, only sinks trained, TP=2+SP", "sinks"),
        Case("gdn_out_norm_sum", "Gated delta net, TP=2"),
        Case("moe_aux_loss_tokens", "Router, TP=2+SP†", grows=True),
        Case("moe_aux_loss_tokens", "The same with padding†", "padded"),
        Case("moe_z_loss_tokens", "Router, TP=2+SP†", grows=True),
        Case("moe_z_loss_tokens", "The same with padding and a mean loss†", "padded"),
        Case("moe_global_aux_loss_dp", "Router, DP=2†"),
        Case("aux_loss_without_count", "Router, TP=2+SP†"),
        Case("mtp_loss_tokens", "GPT, MTP's mean loss alone, CP=2"),
        Case("mtp_loss_tokens", "The same, at times with no target on a rank", "empty"),
        Case("dsa_indexer", "The layer, two micro-batches, TP=2+SP†"),
        Case("average_in_collective", "The flag on hybrid Megatron-FSDP, 2 x 2 ranks†"),
        Case("fsdp_grad_groups", "Megatron-FSDP, EP=2 on two ranks†"),
        Case(
            "torch_fsdp2_per_token",
            "FSDP2, 12 tokens on three ranks†",
            crash="unexpected keyword argument 'force_all_reduce'",
        ),
        Case("peft_megatron_lora", "GPT with LoRA, TP=2+SP", crash="KeyError: 'fan_in_fan_out'"),
    ),
)
ENGINE = Suite(
    "engine",
    [BASE, *starting_with("te-")],
    ("transformer-engine",),
    check.MEGATRON,
    (Case("sink_cp_grad", "GPT with sinks, CP=2", crash=r"must be >= 2\.8\.0"),),
)
DEEPSPEED = Suite(
    "deepspeed",
    starting_with("deepspeed-"),
    ("deepspeed",),
    (),
    (
        Case("ulysses_zero0_scale", "ZeRO-0, SP=4†"),
        Case("ulysses_zero3_group", "ZeRO-3, SP=2, DP=2†"),
        Case("ulysses_zero3_scale", "ZeRO-3, SP=4†"),
        Case("sparse_predivide", "ZeRO-0, DP=2, a factor of 4†"),
    ),
)
SUITES = {suite.name: suite for suite in (BRIDGE, GEMMA4, CORE, ENGINE, DEEPSPEED)}

"""The settings of a job that a check could not run, and that keep it from passing.

Those are the ones that change the algorithm, or that a patch is for. A kernel or a precision that
the CPU lacks is only listed as left out.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ....patches import discover
from ....patching.introspection import installed_version
from ....patching.releases import is_older
from ...results import IN_FP32, UnjudgedSetting

TOP_K_IN_BF16 = UnjudgedSetting("top-k choices, which bf16 rounding would flip", IN_FP32)
_ON_AN_NPU = "lora_npu_widths", "lora_npu_fused_norm"


def may_need(name: str) -> bool:
    """Whether the installed release may have that patch's fault."""
    (patch,) = (each for each in discover() if each.name == name)
    version = installed_version(patch.package)
    return version is not None and not is_older(version, patch.affected.first)


def of_the_machine(has_lora: bool, device: str) -> Iterator[UnjudgedSetting]:
    if has_lora and device != "npu" and installed_version("torch-npu") and may_need(_ON_AN_NPU[0]):
        command = f"mcore-gradfix selftest --device npu {' '.join(_ON_AN_NPU)}"
        yield UnjudgedSetting("LoRA on the NPU's own linear layers", f"test those there: {command}")


def of_swifts_flags(flags: Mapping[str, Any]) -> Iterator[UnjudgedSetting]:
    """What neither our own step nor the shrunk trainer runs."""
    for name in ("moe_expert_capacity_factor", "sequence_packing_scheduler"):
        if flags.get(name):
            yield UnjudgedSetting(f"--{name}")


def of_swifts_optimizer(flags: Mapping[str, Any]) -> Iterator[UnjudgedSetting]:
    """What only ms-swift's own trainer runs."""
    command = "check the training command: mcore-gradfix check -- COMMAND"
    if "muon" in str(flags.get("optimizer")):
        yield UnjudgedSetting("Muon, in whose place Adam ran", command)
    has_rates = any(flags.get(name) is not None for name in ("vit_lr", "aligner_lr"))
    if has_rates and flags.get("finetune") is False and may_need("resumed_group_rates"):
        yield UnjudgedSetting("resuming with several learning rates", command)


def has_a_fault_in_loading(config: Mapping[str, Any]) -> bool:
    """Only a comparison with transformers, which loads a checkpoint, shows it."""
    if config["model_type"] == "qwen3_vl_moe":
        saved_by = str(config.get("transformers_version") or "4")
        return not is_older(saved_by, "5") and may_need("experts_transposed")
    return bool(config["model_type"] == "ernie4_5_moe" and may_need("ernie_router_bias"))

"""Cases on NVIDIA's Megatron-Bridge, and on the layers of Transformer Engine that it leans on."""

import importlib
from functools import partial

from ...harness.layout import Layout
from ..backports import megatron_bridge as backports
from ..backports.megatron_core import backward_scatters_the_norms_gradient
from ..cases import Case, Gradients, Norm, Rig, Values, WholeModel
from ..suites import ENGINE, MEGATRON_BRIDGE
from .common import CP2, DP2, SP2

adapted = partial(WholeModel, MEGATRON_BRIDGE, "megatron_bridge.adapted_job")
rig = partial(Rig, MEGATRON_BRIDGE)

_OLDEST, _OLDER, _BASE, _NEWEST = (
    f"megatron-bridge-{release}" for release in ("0.3.1", "0.5.1", "0.6.2", "0.8.0")
)
_EP2, _ETP2 = Layout(dp=2, ep=2), Layout(2, sp=True, etp=2)
_MLP = {"target_modules": ["linear_fc1", "linear_fc2"], "alpha": 128}
_EVERYTHING = Gradients("loss", "*")
_NO_SUCH_OPTION = "unexpected keyword argument"
_VL = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl"
_SHARED = adapted(model_type="qwen3_moe", peft=_MLP)


def _import_the_trainer() -> None:
    importlib.import_module("megatron.bridge.training.initialize")


def _import_the_step() -> None:
    importlib.import_module("megatron.bridge.training.gpt_step")


CASES = (
    Case(
        "gathered_norm_grad", "A norm and a linear, TP=2+SP†",
        Rig(ENGINE, "fused_norms.with_its_norm"), SP2,
        Gradients("input", "norm"), backport=backward_scatters_the_norms_gradient,
    ),
    Case(
        "gathered_norm_grad", "Qwen3 with LoRA, TP=2+SP", adapted(model_type="qwen3"), SP2,
        Gradients("*.layers.0.*", "*.self_attention.*"), variant="lora",
    ),
    Case(
        "adapter_tp_sync", "Qwen3-MoE with LoRA on the router, TP=2+SP",
        adapted(model_type="qwen3_moe", peft={"target_modules": ["router"]}), SP2,
        _EVERYTHING, refused_with="takes 2 positional arguments",
        reads=(("megatron.bridge.peft.utils", "ParallelLinearAdapter.forward"),),
        backport=backports.router_merges_its_adapter, state_with_the_fix="unsupported",
    ),
    Case(
        "adapter_tp_sync", "DeepSeek-V3 with LoRA on MLA's down projections, TP=2+SP",
        adapted(model_type="deepseek_v3", peft={"target_modules": ["*_down_proj"]}), SP2,
        _EVERYTHING, variant="mla", fixed_on=_NEWEST,
    ),
    Case(
        "adapter_expert_tp", "Qwen3-MoE with LoRA on the experts, TP=2+SP, ETP=2", _SHARED, _ETP2,
        _EVERYTHING,
        backport=backports.experts_adapters_return_an_equal_share,
        state_with_the_fix="unsupported",
    ),
    Case(
        "adapter_expert_tp", "Qwen3-MoE with an adapter for each expert, TP=2+SP, ETP=2",
        adapted(model_type="qwen3_moe", peft={**_MLP, "share_expert_adapters": False}), _ETP2,
        _EVERYTHING, variant="each_expert", refused_with=_NO_SUCH_OPTION,
    ),
    Case(
        "adapter_expert_tp", "DeepSeek-V3 with LoRA on an overlapped shared expert, TP=2+SP",
        adapted(
            model_type="deepseek_v3", peft={"target_modules": ["*.shared_experts.linear_fc*"]},
            moe_shared_expert_overlap=True,
        ),
        SP2, _EVERYTHING, variant="shared_expert",
    ),
    Case(
        "adapter_ep_sum", "Qwen3-MoE with LoRA on the experts, EP=2", _SHARED, _EP2,
        Gradients("*"),
        backport=backports.shared_adapters_are_summed_after_the_step,
        state_with_the_fix="unsupported",
    ),
    Case(
        "adapter_ep_sum", "The same without fused gradients, EP=2",
        adapted(model_type="qwen3_moe", peft=_MLP, gradient_accumulation_fusion=False), _EP2,
        Gradients("*"), variant="not_fused", faulty_on=_OLDEST, fixed_on=_BASE,
    ),
    Case(
        "adapter_ep_sum", "The same in Megatron-Bridge's own trainer, EP=2",
        adapted(model_type="qwen3_moe", peft=_MLP, own_trainer=True), _EP2,
        Gradients("*"), variant="own_trainer", faulty_on=_OLDER, fixed_on=_NEWEST,
    ),
    Case(
        "adapter_ep_sum", "Qwen3-MoE with shared outer factors, DP=2",
        adapted(
            model_type="qwen3_moe", peft={**_MLP, "experts_shared_outer_loras": True},
            gradient_accumulation_fusion=False,
        ),
        DP2, Gradients("*_fc1.adapter.linear_in.*", "*_fc2.adapter.linear_out.*", factor=2),
        variant="shared_outer", fixed_on=_NEWEST, refused_with=_NO_SUCH_OPTION,
    ),
    Case(
        "adapter_ep_norm", "Qwen3-MoE with LoRA on the experts, EP=2", _SHARED, _EP2,
        Norm(),
        backport=backports.the_optimizer_counts_a_shared_adapter_once,
    ),
    Case(
        "adapter_ep_start", "A new adapter that experts share, EP=2†",
        rig("megatron_bridge.new_shared_adapter"), _EP2,
        Values("the starting weights"), faulty_on=_OLDER, fixed_on=_BASE,
        state_with_the_fix="not_needed",
    ),
    Case(
        "adapter_init_scale", "A new adapter, TP=2+SP†", rig("megatron_bridge.new_adapter_scale"),
        SP2, Values("the starting scales"),
        fixed_on=_NEWEST, state_with_the_fix="not_needed",
    ),
    Case(
        "dora_tp", "Qwen3 with DoRA, TP=2+SP", adapted(model_type="qwen3", kind="dora"), SP2,
        _EVERYTHING, backport=backports.dora_takes_whole_rows,
    ),
    Case(
        "canonical_lora_heads", "Qwen3 with one key head and canonical LoRA, TP=2",
        adapted(model_type="qwen3", kind="canonical_lora", model={"num_key_value_heads": 1}),
        Layout(2), _EVERYTHING,
        backport=backports.canonical_lora_interleaves_whole_heads,
        state_with_the_fix="unsupported",
    ),
    Case(
        "multi_lora_tp", "Qwen3 with two adapters, TP=2+SP",
        WholeModel(MEGATRON_BRIDGE, "megatron_bridge.multi_lora_job", model_type="qwen3"), SP2,
        Gradients(
            "*.layers.0.*", "*.self_attention.*", "*.linear_fc1.*", "*.linear_fc2.*.linear_in.*",
        ),
        faulty_on=_NEWEST, refused_with="cannot import name 'multi_lora'",
        backport=backports.multi_lora_sums, state_with_the_fix="unsupported",
    ),
    Case(
        "deepstack_split_sum", "Qwen3-VL with VLM LoRA, TP=2+SP",
        WholeModel(MEGATRON_BRIDGE, "megatron_bridge.vision_job"), SP2,
        Gradients("vision_model.decoder.layers.0.*", "*.deepstack_merger_list.*"),
        reads=((f"{_VL}.model", "split_deepstack_embs"),),
        backport=backports.deepstack_is_summed, state_with_the_fix="unsupported",
    ),
    Case(
        "vision_cp_sum", "Image features gathered over CP=2†",
        rig("megatron_bridge.gathered_images"), CP2, Gradients("*"),
        faulty_on=_OLDER, fixed_on=_BASE, state_with_the_fix="not_needed",
        reads=((f"{_VL}.utils", "AllGatherVisionEmbeddings.backward"),),
        refused_with="no attribute 'AllGatherVisionEmbeddings'",
    ),
    Case(
        "mtp_loss_mask", "Qwen3 with MTP and prompts, under `gpt_step`, DP=2",
        WholeModel(MEGATRON_BRIDGE, "megatron_bridge.gpt_step_job"), DP2, Gradients("*"),
        prepare=_import_the_step, refused_with="No module named",
        faulty_on=f"{_BASE}+nvidia-training", fixed_on=f"{_NEWEST}+nvidia-training",
    ),
    Case(
        "mtp_stage_embedding", "Qwen3 with MTP on the middle stage, PP=3",
        rig("megatron_bridge.mtp_before_the_last_stage"), Layout(pp=3),
        Gradients("embedding.*", "output_layer.*"), faulty_on=_OLDER,
        prepare=_import_the_trainer, refused_with="No module named",
        backport=backports.the_embedding_is_tied_by_the_layout,
    ),
)  # fmt: skip

"""The one list of cases, as data. Reading it imports no framework.

A row gives a patch its regression tests, its contract tests, its line in the correctness benchmark
and its entries in the docs. `cases.py` explains the fields.
"""

from functools import partial

from mcore_gradfix.harness.layout import Layout

from . import backports
from .cases import Case, Crash, Gradients, Norm, Rig, WholeModel
from .harms import Harm
from .npu_branch import take_npu_branch
from .suites import BRIDGE, CORE, DEEPSPEED, ENGINE, GEMMA4, SWIFT, XTUNER, Suite

TP_SIZES = (2, 4, 8)
SP2, CP2, DP2 = Layout(2, sp=True), Layout(cp=2), Layout(dp=2)
NEWEST_CORE, NEWEST_DEEPSPEED = "mcore-0.21.0", "deepspeed-0.20.3"

bridge_model = partial(WholeModel, BRIDGE, "bridge.tiny_job")
gpt = partial(WholeModel, CORE, "gpt.gpt_job")
router = partial(Rig, CORE, "routers.run")
quadratic = partial(Rig, CORE, "quadratic.run")
ulysses = partial(Rig, DEEPSPEED, "ulysses.run")

_MODULES = "mcore_bridge.model.modules"
_ROUTER = "megatron.core.transformer.moe.router"
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
_ATTACH = (_ROUTER, "TopKRouter.attach_and_log_load_balancing_loss")
REDUCTION = (
    "megatron.core.distributed.finalize_model_grads",
    "_allreduce_non_tensor_model_parallel_grads",
)

CASES = (
    # megatron-core
    Case(
        "expert_dp_group", "MoE GPT, TP=2+SP, EP=1",
        WholeModel(CORE, "gpt.moe_job", num_attention_heads=max(TP_SIZES)), SP2,
        Gradients("*.experts.*"), Harm.DRIFT, fixed_on=NEWEST_CORE, grows=True,
    ),
    Case(
        "grad_norm_shards", "GPT without `perform_initialization`, TP=2+SP",
        gpt(perform_initialization=False, num_attention_heads=max(TP_SIZES)), SP2,
        Norm(), Harm.WRONG_NORM, fixed_on=NEWEST_CORE, grows=True,
        reads=(
            ("megatron.core.tensor_parallel.layers", "param_is_not_tensor_parallel_duplicate"),
            REDUCTION,
        ),
    ),
    Case(
        "grad_norm_shards", "GPT, only sinks trained, TP=2+SP",
        WholeModel(CORE, "gpt.sinks_alone_job"), SP2,
        Norm(), Harm.WRONG_NORM, variant="sinks", fixed_on=NEWEST_CORE,
    ),
    Case(
        "gdn_out_norm_sum", "Gated delta net, TP=2",
        WholeModel(CORE, "gpt.gated_delta_net_job"), Layout(2),
        Gradients("*.out_norm.weight"), Harm.DRIFT,
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "moe_aux_loss_tokens", "Router, TP=2+SP†", router(kind="aux_loss"), SP2,
        Gradients("*", factor=1 / 2), Harm.REWEIGHTED_LOSS, grows=True,
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
        reads=(_ATTACH, (_ROUTER, "get_tokens_per_expert_and_token_count")),
    ),
    Case(
        "moe_aux_loss_tokens", "The same with padding†", router(kind="aux_loss", padded=True), SP2,
        Gradients("*", factor=2), Harm.REWEIGHTED_LOSS, variant="padded",
        faulty_on="bridge-1.6.5-mcore-0.19.2",
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "moe_z_loss_tokens", "Router, TP=2+SP†", router(kind="z_loss"), SP2,
        Gradients("*", factor=1 / 2), Harm.REWEIGHTED_LOSS, fixed_on=NEWEST_CORE, grows=True,
    ),
    Case(
        "moe_z_loss_tokens", "The same with padding and a mean loss†",
        router(kind="z_loss", per_token=False, padded=True), SP2,
        Gradients("*"), Harm.REWEIGHTED_LOSS, variant="padded",
    ),
    Case(
        "moe_global_aux_loss_dp", "Router, DP=2†", router(kind="global_aux_loss"), DP2,
        Gradients("*", factor=1 / 2), Harm.REWEIGHTED_LOSS, reads=(_ATTACH,),
        backport=backports.global_aux_loss_times_dp, state_with_the_fix="not_needed",
    ),
    Case(
        "aux_loss_without_count", "Router, TP=2+SP†", router(kind="aux_loss", counted=False), SP2,
        Gradients("*", factor=128), Harm.REWEIGHTED_LOSS,
        backport=partial(backports.aux_loss_over, tokens=128), state_with_the_fix="unsupported",
    ),
    Case(
        "mtp_loss_tokens", "GPT, MTP's mean loss alone, CP=2",
        WholeModel(CORE, "mtp.mtp_with_targets_job"), CP2,
        Gradients("*"), Harm.REWEIGHTED_LOSS, fixed_on=NEWEST_CORE,
    ),
    Case(
        "mtp_loss_tokens", "The same, at times with no target on a rank",
        WholeModel(CORE, "mtp.gpt_mtp_job", per_token=False), CP2,
        Gradients("*"), Harm.REWEIGHTED_LOSS, variant="empty", fixed_on=NEWEST_CORE,
    ),
    Case(
        "dsa_indexer", "The layer, two micro-batches, TP=2+SP†", Rig(CORE, "dsa.run"), SP2,
        Gradients("*", factor=4), Harm.REWEIGHTED_LOSS, fixed_on=NEWEST_CORE,
    ),
    Case(
        "average_in_collective", "The flag on hybrid Megatron-FSDP, 2 x 2 ranks†",
        quadratic(fsdp=True, instances=2, per_token=True, ddp={"average_in_collective": True}),
        Layout(dp=4), Gradients("*", factor=1 / 2), Harm.FACTOR_ON_SOME,
    ),
    Case(
        "fsdp_grad_groups", "Megatron-FSDP, EP=2 on two ranks†",
        quadratic(fsdp=True), Layout(dp=2, ep=2), Gradients("*expert*", factor=2),
        {Harm.FACTOR_ON_SOME: "", Harm.WRONG_GRADIENTS: "where it refuses the job"},
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
        reads=((_FSDP, "GradReducePipeline._bucket_group_gradient_reduce"),),
    ),
    Case(
        "torch_fsdp2_per_token", "FSDP2, 12 tokens on three ranks†",
        quadratic(torch_fsdp2=True, per_token=True), Layout(dp=3),
        Gradients("*", factor=4), Harm.FACTOR_ON_ALL,
        faulty_on=NEWEST_CORE, refused_with="unexpected keyword argument 'force_all_reduce'",
        backport=backports.fsdp2_scales_gradients, state_with_the_fix="not_needed",
    ),
    Case(
        "label_smoothing_vocab", "The loss alone, TP=2†",
        Rig(CORE, "single_layers.label_smoothing"), Layout(2), Gradients("*"), Harm.WRONG_GRADIENTS,
    ),
    Case(
        "gathered_logits_loss", "GPT without `parallel_output`, TP=2",
        gpt(gathers_logits=True), Layout(2), Gradients("*", "loss"), Harm.WRONG_GRADIENTS,
    ),
    Case(
        "mla_rotary_key_sum", "GPT with MLA, TP=2", WholeModel(CORE, "gpt.mla_job", num_layers=1),
        Layout(2), Gradients("*.linear_kv_down_proj.*", "*.input_layernorm.*", "embedding.*"),
        Harm.WRONG_GRADIENTS,
        backport=backports.mla_sums_rotary_key, state_with_the_fix="unsupported",
    ),
    Case(
        "strided_reduce", "A transposed copy, TP=2†", Rig(CORE, "single_layers.transposed_copy"),
        Layout(2), Gradients("*"), Harm.DRIFT, fixed_on=NEWEST_CORE,
    ),
    Case(
        "mtp_repeated_z_loss", "Router, one of three depths†", router(kind="z_loss", mtp_depths=3),
        Layout(), Gradients("*", factor=3), Harm.REWEIGHTED_LOSS,
        faulty_on="bridge-1.6.5-mcore-0.19.2", refused_with="cannot repeat an MTP layer",
        backport=backports.z_loss_over_mtp_depths, state_with_the_fix="not_needed",
    ),
    Case(
        "mamba_packed_samples", "The layer on three packed samples†",
        Rig(CORE, "single_layers.packed_mamba"), Layout(), Gradients("*"), Harm.WRONG_GRADIENTS,
        faulty_on="bridge-1.6.5-mcore-0.19.2", fixed_on=NEWEST_CORE,
    ),
    # PEFT
    Case(
        "peft_megatron_lora", "GPT with LoRA, TP=2+SP",
        WholeModel(CORE, "gpt.peft_lora_job"), SP2,
        Crash("KeyError: 'fan_in_fan_out'"), Harm.CRASH, reference_needs_patch=True,
        backport=backports.peft_runs_on_megatron,
        reads=(("peft.tuners.lora.tp_layer", "LoraParallelLinear.forward"),),
    ),
    # Transformer Engine
    Case(
        "sink_cp_grad", "GPT with sinks, CP=2",
        WholeModel(ENGINE, "gpt.all_to_all_job", softmax_type="learnable"), CP2,
        Gradients("*.softmax_offset", factor=2), Harm.FACTOR_ON_SOME,
        refused_with=r"must be >= 2\.8\.0",
        backport=backports.sinks_return_to_one_rank, state_with_the_fix="not_needed",
    ),
    # mcore-bridge
    Case(
        "ple_tp_average", "Qwen4-Exp, TP=2+SP",
        bridge_model(model_type="qwen4_exp", heads=max(TP_SIZES)), SP2,
        Gradients("*.ple.*_proj.*", "*.ple.norm_*", "*.ple.conv1d.*", factor=2),
        Harm.FACTOR_ON_SOME, grows=True,
        reads=((f"{_MODULES}.ple", "Qwen4ExpTextPLELayer.forward"), REDUCTION),
    ),
    Case(
        "lora_tp_sync", "Qwen4-Exp with LoRA, TP=2+SP",
        bridge_model(model_type="qwen4_exp", heads=max(TP_SIZES), lora=True), SP2,
        Gradients(
            "*.ple.*.lora_A.*", "*.in_proj_*.lora_A.*", "*.out_proj.lora_B.*",
            "*hyper_connection*.lora_B.*",
        ),
        {Harm.DRIFT: 'where it logs "was partial"', Harm.FACTOR_ON_SOME: 'where it logs "removed"'},
        grows=True, reads=(REDUCTION,),
    ),
    Case(
        "gdn_tp_average", "Qwen3.5, TP=2+SP",
        bridge_model(model_type="qwen3_5", heads=max(TP_SIZES)), SP2,
        Gradients("*.in_proj.layer_norm_weight", factor=2), Harm.FACTOR_ON_SOME, grows=True,
        reads=((f"{_MODULES}.gated_delta_net", "GatedDeltaNet.forward"), REDUCTION),
    ),
    Case(
        "lora_npu_widths", "Qwen3, row layers, TP=2+SP‡",
        bridge_model(model_type="qwen3", lora=["linear_proj", "linear_fc2"]), SP2,
        Crash("GEMM not possible"), Harm.CRASH, prepare=take_npu_branch,
    ),
    Case(
        "lora_npu_widths", "DeepSeek-V3, a column layer, TP=2+SP‡",
        bridge_model(model_type="deepseek_v3", lora=["shared_experts.linear_fc1"]), SP2,
        Crash("must match the size"), Harm.CRASH, variant="column", prepare=take_npu_branch,
    ),
    Case(
        "lora_npu_fused_norm", "Qwen3, all linear layers, TP=2+SP‡",
        bridge_model(model_type="qwen3", lora=True), SP2,
        Crash("to expose post-norm activations"), Harm.CRASH, prepare=take_npu_branch,
        backport=backports.lora_fuses_norm_on_npu, state_with_the_fix="not_needed",
    ),
    Case(
        "tied_embedding_stages", "Qwen3 with LoRA and a saved embedding, PP=2",
        bridge_model(model_type="qwen3", tied=True, lora=True, modules_to_save=["word_embeddings"]),
        Layout(pp=2), Crash(r"\bhang\b"), Harm.CRASH, backport=backports.peft_saves_tied_output,
    ),
    Case(
        "qsa_packed_blocks", "The layer on three packed sequences†",
        Rig(BRIDGE, "qsa.run"), Layout(), Gradients("*"), Harm.ANOTHER_FORWARD,
    ),
    Case(
        "bailing_cp_attention", "Bailing hybrid with LoRA, CP=2",
        WholeModel(BRIDGE, "bridge.shrunk_job", model_type="bailing_hybrid", layout=CP2, lora=True),
        CP2, Gradients("*", "loss"), Harm.WRONG_GRADIENTS,
        backport=backports.bailing_gathers_sequence, state_with_the_fix="not_needed",
    ),
    Case(
        "mtp_cp_embedding_grad", "Qwen3-VL with MTP, CP=2",
        bridge_model(model_type="qwen3_vl", mtp_num_layers=2), CP2,
        Gradients("*.word_embeddings.weight"), Harm.SMALL_PART_LOST,
    ),
    Case(
        "mtp_cp_positions", "Qwen3 with MTP, CP=2",
        bridge_model(model_type="qwen3", mtp_num_layers=2), CP2,
        Gradients("*"), Harm.ANOTHER_FORWARD,
        backport=backports.mtp_shifts_positions_across_cp, state_with_the_fix="unsupported",
    ),
    Case(
        "mtp_loss_tokens", "Qwen3, MTP's per-token loss alone, CP=2",
        WholeModel(BRIDGE, "bridge.bridge_mtp_job", per_token=True), CP2,
        Gradients("*"), Harm.REWEIGHTED_LOSS,
    ),
    Case(
        "gemma4_norm_tp_average", "Gemma 4, TP=2+SP",
        WholeModel(GEMMA4, "bridge.shrunk_job", model_type="gemma4", layout=SP2), SP2,
        Gradients("*.per_layer_projection_norm.weight", factor=2), Harm.FACTOR_ON_SOME,
        reads=(("mcore_bridge.model.mm_gpts.gemma4", "Gemma4TextGPTModel.forward"), REDUCTION),
    ),
    Case(
        "deepstack_tp_sum", "Qwen3-VL with an image, TP=2+SP",
        WholeModel(BRIDGE, "swift_batches.image_job"), SP2,
        Gradients("*.deepstack_merger_list.*", "*.blocks.0.*", "*.patch_embed.*", "*.pos_embed.*"),
        Harm.FACTOR_ON_SOME,
        backport=backports.deepstack_is_summed, state_with_the_fix="unsupported",
    ),
    Case(
        "moe_packed_padding", "Qwen3-MoE, TP=2+SP, CP=2",
        WholeModel(BRIDGE, "swift_batches.padded_job"), Layout(2, sp=True, cp=2),
        Gradients("*embedding*", "*.layers.0.*", "*.self_attention.*", "*.router.*", "*.pre_mlp_*"),
        Harm.REWEIGHTED_LOSS,
    ),
    Case(
        "score_head_init", "A new head's weights, TP=2†", Rig(BRIDGE, "new_weights.head"),
        Layout(2), Gradients("*"), Harm.ANOTHER_START,
    ),
    Case(
        "score_head_load", "A saved head with one label, TP=2†",
        Rig(BRIDGE, "new_weights.saved_head"), Layout(2),
        Crash("is invalid for input of size"), Harm.CRASH,
    ),
    Case(
        "lora_seed", "A new adapter's weights, TP=2+SP, EP=2, PP=2†",
        Rig(BRIDGE, "new_weights.adapter"), Layout(2, sp=True, ep=2, pp=2), Gradients("*"),
        Harm.ANOTHER_START,
    ),
    Case(
        "lora_options", "Qwen3 with rsLoRA†", Rig(BRIDGE, "new_weights.rslora"), Layout(),
        Gradients("*", "loss"), Harm.ANOTHER_START,
    ),
    # ms-swift
    Case(
        "gkd_vocab_shards", "GKD's loss, a larger teacher, TP=4†",
        Rig(SWIFT, "swift_losses.gkd", student=16, teacher=24), Layout(4), Gradients("*"),
        Harm.WRONG_GRADIENTS,
    ),
    Case(
        "gkd_vocab_shards", "The same with a smaller teacher, TP=2†",
        Rig(SWIFT, "swift_losses.gkd", student=24, teacher=16), Layout(2), Gradients("*"),
        Harm.WRONG_GRADIENTS, variant="smaller",
    ),
    Case(
        "log_softmax_tp_grad", "GRPO's log-probabilities, TP=2†", Rig(SWIFT, "swift_losses.grpo"),
        Layout(2), Gradients("*"), Harm.WRONG_GRADIENTS,
        faulty_on="swift-4.5.2", fixed_on="swift-4.6.0",
    ),
    # DeepSpeed. A layout's CP is the size of Ulysses.
    Case(
        "ulysses_zero0_scale", "ZeRO-0, SP=4†", ulysses(), Layout(cp=4),
        Gradients("*", factor=1 / 4), Harm.FACTOR_ON_ALL,
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
        reads=(("deepspeed.runtime.engine", "DeepSpeedEngine._reduce_non_expert_gradients"),),
    ),
    Case(
        "ulysses_zero3_group", "ZeRO-3, SP=2, DP=2†",
        ulysses(zero=3, zero_config={"reduce_scatter": False}), Layout(cp=2, dp=2),
        Gradients("*"), Harm.WRONG_GRADIENTS,
    ),
    Case(
        "ulysses_zero3_scale", "ZeRO-3, SP=4†", ulysses(zero=3), Layout(cp=4),
        Gradients("*", factor=1 / 4), Harm.FACTOR_ON_ALL,
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
    ),
    Case(
        "sparse_predivide", "ZeRO-0, DP=2, a factor of 4†",
        ulysses(sparse=True, config={"gradient_predivide_factor": 4.0}), DP2,
        Gradients("embedding.weight", factor=4), Harm.FACTOR_ON_SOME,
        backport=backports.sparse_not_predivided, state_with_the_fix="not_needed",
    ),
    # XTuner
    Case(
        "xtuner_fp32_reduce", "Dense Qwen3 with two norms in fp32, DP=2",
        Rig(XTUNER, "xtuner.run_dense"), DP2,
        Gradients("norm.weight", "*.q_norm.weight"), Harm.DRIFT,
    ),
    Case(
        "xtuner_global_aux_loss", "A linear router's local loss, DP=2",
        Rig(XTUNER, "xtuner.run_aux_loss"), DP2, Gradients("*"), Harm.REWEIGHTED_LOSS,
    ),
)  # fmt: skip


def cases_of(*suites: Suite) -> list[Case]:
    return [case for case in CASES if case.suite in suites]


def first_case(patch: str) -> Case:
    for case in CASES:
        if case.patch == patch:
            return case
    raise LookupError(f"{patch} has no row in rigs/catalogue.py")

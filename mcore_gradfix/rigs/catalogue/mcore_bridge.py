"""Cases on models that mcore-bridge builds."""

from functools import partial

from ...harness.layout import Layout
from ..backports import mcore_bridge as backports
from ..cases import Case, Crash, Gradients, Rig, Values, WholeModel
from ..npu_branch import take_npu_branch
from ..suites import BRIDGE, GEMMA4
from .common import CORE_0_19, CP2, REDUCTION, SP2, TP_SIZES

bridge_model = partial(WholeModel, BRIDGE, "bridge.tiny_job")
gemma4 = partial(WholeModel, GEMMA4, "bridge.shrunk_job", model_type="gemma4")
fused_rope = partial(Rig, BRIDGE, "bridge.with_setting", packed=True, apply_rope_fusion=True)
loading = partial(Rig, BRIDGE, "loading.run")

PP2 = Layout(pp=2)
NEWEST_BRIDGE = "bridge-1.8.0-mcore-0.21.0"
_MODULES = "mcore_bridge.model.modules"

CASES = (
    Case(
        "ple_tp_average", "Qwen4-Exp, TP=2+SP",
        bridge_model(model_type="qwen4_exp", heads=max(TP_SIZES)), SP2,
        Gradients("*.ple.*_proj.*", "*.ple.norm_*", "*.ple.conv1d.*", factor=2),
        grows=True,
        reads=((f"{_MODULES}.ple", "Qwen4ExpTextPLELayer.forward"), REDUCTION),
        fixed_on=NEWEST_BRIDGE, state_with_the_fix="not_needed",
    ),
    Case(
        "lora_tp_sync", "Qwen4-Exp with LoRA, TP=2+SP",
        bridge_model(model_type="qwen4_exp", heads=max(TP_SIZES), lora=True), SP2,
        Gradients(
            "*.ple.*.lora_A.*", "*.in_proj_*.lora_A.*", "*.out_proj.lora_B.*",
            "*hyper_connection*.lora_B.*",
        ),
        grows=True, reads=(REDUCTION,),
        fixed_on=NEWEST_BRIDGE,
    ),
    Case(
        "gdn_tp_average", "Qwen3.5, TP=2+SP",
        bridge_model(model_type="qwen3_5", heads=max(TP_SIZES)), SP2,
        Gradients("*.in_proj.layer_norm_weight", factor=2), grows=True,
        reads=((f"{_MODULES}.gated_delta_net", "GatedDeltaNet.forward"), REDUCTION),
        fixed_on=NEWEST_BRIDGE, state_with_the_fix="not_needed",
    ),
    Case(
        "lora_npu_widths", "Qwen3, row layers, TP=2+SP‡",
        bridge_model(model_type="qwen3", lora=["linear_proj", "linear_fc2"]), SP2,
        Crash("GEMM not possible"), prepare=take_npu_branch, fixed_on=NEWEST_BRIDGE,
    ),
    Case(
        "lora_npu_widths", "DeepSeek-V3, a column layer, TP=2+SP‡",
        bridge_model(model_type="deepseek_v3", lora=["shared_experts.linear_fc1"]), SP2,
        Crash("must match the size"), variant="column", prepare=take_npu_branch,
    ),
    Case(
        "lora_npu_fused_norm", "Qwen3, all linear layers, TP=2+SP‡",
        bridge_model(model_type="qwen3", lora=True), SP2,
        Crash("to expose post-norm activations"), prepare=take_npu_branch,
        fixed_on=NEWEST_BRIDGE, state_with_the_fix="not_needed",
    ),
    Case(
        "tied_embedding_stages", "Qwen3 with LoRA and a saved embedding, PP=2",
        bridge_model(model_type="qwen3", tied=True, lora=True, modules_to_save=["word_embeddings"]),
        Layout(pp=2), Crash(r"\bhang\b"), backport=backports.peft_saves_tied_output,
    ),
    Case(
        "qsa_packed_blocks", "The layer on three packed sequences†",
        Rig(BRIDGE, "qsa.run"), Layout(), Gradients("*"),
        fixed_on=NEWEST_BRIDGE, state_with_the_fix="not_needed",
    ),
    Case(
        "bailing_cp_attention", "Bailing hybrid with LoRA, CP=2",
        WholeModel(BRIDGE, "bridge.shrunk_job", model_type="bailing_hybrid", layout=CP2, lora=True),
        CP2, Gradients("*", "loss"),
        backport=backports.bailing_gathers_sequence, state_with_the_fix="not_needed",
    ),
    Case(
        "mtp_cp_embedding_grad", "Qwen3-VL with MTP, CP=2",
        bridge_model(model_type="qwen3_vl", mtp_num_layers=2), CP2,
        Gradients("*.word_embeddings.weight"),
        backport=backports.mtp_shifts_the_gathered_embeddings,
    ),
    Case(
        "mtp_cp_positions", "Qwen3 with MTP, CP=2",
        bridge_model(model_type="qwen3", mtp_num_layers=2), CP2,
        Gradients("*"),
        backport=backports.mtp_shifts_positions_across_cp, state_with_the_fix="unsupported",
    ),
    Case(
        "mtp_loss_tokens", "Qwen3, MTP's per-token loss alone, CP=2",
        WholeModel(BRIDGE, "bridge.bridge_mtp_job", per_token=True), CP2,
        Gradients("*"),
    ),
    Case(
        "gemma4_norm_tp_average", "Gemma 4, TP=2+SP",
        gemma4(layout=SP2), SP2,
        Gradients("*.per_layer_projection_norm.weight", factor=2),
        reads=(("mcore_bridge.model.mm_gpts.gemma4", "Gemma4TextGPTModel.forward"), REDUCTION),
        backport=backports.gemma4_divides_the_norms_gradient, state_with_the_fix="unsupported",
    ),
    Case(
        "gemma4_recompute_kv", "Gemma 4 with full recomputation†",
        Rig(
            GEMMA4, "bridge.with_setting", model_type="gemma4", recompute_granularity="full",
            recompute_method="uniform", recompute_num_layers=1,
        ),
        Layout(),
        Gradients(
            "*embed*", "*model.per_layer_*", "*.layers.0.*", "*.layers.1.*.linear_qkv.*",
            "*.layers.1.*.k_layernorm.*",
        ),
        backport=backports.recomputation_keeps_the_graph, state_with_the_fix="unsupported",
    ),
    Case(
        "gemma4_pp_packed", "Gemma 4, packed, PP=2",
        gemma4(layout=PP2, packed=True), PP2,
        Crash("must be 3D tensors"),
        backport=backports.gemma4_packs_what_it_receives,
    ),
    Case(
        "gemma4_cp_inputs", "Gemma 4, packed, CP=2",
        gemma4(layout=CP2, packed=True, cp_comm_type="a2a"), CP2,
        Crash("must match the size"),
        backport=backports.gemma4_cuts_its_tokens, state_with_the_fix="unsupported",
    ),
    Case(
        "ple_table_sum", "Qwen4-Exp, TP=2+SP", bridge_model(model_type="qwen4_exp"), SP2,
        Gradients("*.ngram_embedding.weight"), faulty_on=NEWEST_BRIDGE,
        fixed_on=BRIDGE.base, state_with_the_fix="not_needed",
    ),
    Case(
        "rope_fusion", "Qwen2.5-VL, packed†", fused_rope(model_type="qwen2_5_vl"), Layout(),
        Gradients("*"), fixed_on=NEWEST_BRIDGE,
    ),
    Case(
        "rope_fusion", "GLM-4, packed†", fused_rope(model_type="glm4"), Layout(),
        Gradients("*", "loss"), variant="interleaved",
        fixed_on=NEWEST_BRIDGE,
    ),
    Case(
        "rope_fusion", "DeepSeek-V3, packed†", fused_rope(model_type="deepseek_v3"), Layout(),
        Gradients("*", "loss"), variant="mla", fixed_on=NEWEST_BRIDGE,
    ),
    Case(
        "absorbed_mla_lora", "DeepSeek-V3.2 with that adapter alone, TP=2+SP†",
        Rig(BRIDGE, "bridge.absorbed_lora"), SP2, Gradients("*", "loss"),
        faulty_on=CORE_0_19, refused_with="to support .DSAttention|mla_proj_use_quantization",
        backport=backports.absorbed_mla_merges_adapters, state_with_the_fix="unsupported",
    ),
    Case(
        "experts_transposed", "Qwen3-VL-MoE, as transformers saves it†",
        loading(model_type="qwen3_vl_moe"), Layout(), Values("the logits"),
        backport=backports.experts_are_loaded_outputs_first,
    ),
    Case(
        "head_tied_by_text", "Qwen3-VL-MoE, with the config that transformers saves†",
        loading(model_type="qwen3_vl_moe", with_saved_config=True), Layout(), Values("the logits"),
        backport=backports.the_top_of_the_config_decides_on_tying,
    ),
    Case(
        "nemotron_dense_mlp", "Nemotron-H, as transformers saves it†",
        loading(model_type="nemotron_h", hybrid_override_pattern="*-*-", num_hidden_layers=4),
        Layout(), Values("the logits"),
        faulty_on=CORE_0_19, refused_with="has no architecture",
        backport=backports.nemotron_converts_dense_layers_with_the_mixers,
    ),
    Case(
        "ernie_router_bias", "ERNIE 4.5 MoE, as transformers saves it†",
        loading(model_type="ernie4_5_moe"), Layout(), Values("the logits"),
        backport=backports.softmax_routers_take_a_bias,
    ),
    Case(
        "deepstack_tp_sum", "Qwen3-VL with an image, TP=2+SP",
        WholeModel(BRIDGE, "swift_batches.image_job"), SP2,
        Gradients("*.deepstack_merger_list.*", "*.blocks.0.*", "*.patch_embed.*", "*.pos_embed.*"),
        backport=backports.deepstack_is_summed, state_with_the_fix="unsupported",
    ),
    Case(
        "moe_packed_padding", "Qwen3-MoE, TP=2+SP, CP=2",
        WholeModel(BRIDGE, "swift_batches.padded_job"), Layout(2, sp=True, cp=2),
        Gradients("*embedding*", "*.layers.0.*", "*.self_attention.*", "*.router.*", "*.pre_mlp_*"),
        backport=backports.packed_batches_get_a_padding_mask,
    ),
    Case(
        "score_head_init", "A new head's weights, TP=2†", Rig(BRIDGE, "new_weights.head"),
        Layout(2), Values("the starting weights"),
        backport=backports.loader_draws_the_head,
    ),
    Case(
        "score_head_load", "A saved head with one label, TP=2†",
        Rig(BRIDGE, "new_weights.saved_head"), Layout(2),
        Crash("is invalid for input of size"),
        backport=backports.only_what_is_cut_is_padded,
    ),
    Case(
        "lora_seed", "A new adapter's weights, TP=2+SP, EP=2, PP=2†",
        Rig(BRIDGE, "new_weights.adapter"), Layout(2, sp=True, ep=2, pp=2),
        Values("the starting weights"),
        backport=backports.lora_is_drawn_whole_from_one_seed, state_with_the_fix="unsupported",
    ),
    Case(
        "lora_options", "Qwen3 with rsLoRA†", Rig(BRIDGE, "new_weights.rslora"), Layout(),
        Gradients("*", "loss"), fixed_on=NEWEST_BRIDGE,
    ),
)  # fmt: skip

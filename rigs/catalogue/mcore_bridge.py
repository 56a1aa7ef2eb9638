"""Cases on models that mcore-bridge builds."""

from functools import partial

from mcore_gradfix.harness.layout import Layout

from .. import backports
from ..cases import Case, Crash, Gradients, Rig, WholeModel
from ..harms import Harm
from ..npu_branch import take_npu_branch
from ..suites import BRIDGE, GEMMA4
from .common import CP2, REDUCTION, SP2, TP_SIZES

bridge_model = partial(WholeModel, BRIDGE, "bridge.tiny_job")

_MODULES = "mcore_bridge.model.modules"

CASES = (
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
)  # fmt: skip

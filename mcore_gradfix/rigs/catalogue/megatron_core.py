"""Cases on megatron-core alone, with PEFT and Transformer Engine."""

from functools import partial

from ...harness.layout import Layout
from ..backports import megatron_core as backports
from ..cases import Case, Crash, Gradients, Norm, Rig, Values, WholeModel
from ..suites import CORE, ENGINE
from .common import CORE_0_19, CP2, DP2, NEWEST_CORE, REDUCTION, SP2, TP_SIZES

gpt = partial(WholeModel, CORE, "gpt.gpt_job")
router = partial(Rig, CORE, "routers.run")
quadratic = partial(Rig, CORE, "quadratic.run")
fsdp = partial(Rig, CORE, "fsdp.run")
optimizer_over_all = partial(
    fsdp, instances=2, overlap_grad_reduce=True, outer_dp_sharding_strategy="optim"
)

_ROUTER = "megatron.core.transformer.moe.router"
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
_RECOMPUTES_MLP = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
_FUSED = {"gradient_accumulation_fusion": True}
_ATTACH = (_ROUTER, "TopKRouter.attach_and_log_load_balancing_loss")

CASES = (
    Case(
        "expert_dp_group", "MoE GPT, TP=2+SP, EP=1",
        WholeModel(CORE, "gpt.moe_job", num_attention_heads=max(TP_SIZES)), SP2,
        Gradients("*.experts.*"), fixed_on=NEWEST_CORE, grows=True,
    ),
    Case(
        "grad_norm_shards", "GPT without `perform_initialization`, TP=2+SP",
        gpt(perform_initialization=False, num_attention_heads=max(TP_SIZES)), SP2,
        Norm(), fixed_on=NEWEST_CORE, grows=True,
        reads=(
            ("megatron.core.tensor_parallel.layers", "param_is_not_tensor_parallel_duplicate"),
            REDUCTION,
        ),
    ),
    Case(
        "grad_norm_shards", "GPT, only sinks trained, TP=2+SP",
        WholeModel(CORE, "gpt.sinks_alone_job"), SP2,
        Norm(), variant="sinks", fixed_on=NEWEST_CORE,
    ),
    Case(
        "grad_norm_shards", "The first on Megatron-FSDP, TP=2+SP",
        fsdp(model={"perform_initialization": False}), SP2,
        Norm(), variant="fsdp", fixed_on=NEWEST_CORE,
    ),
    Case(
        "gdn_out_norm_sum", "Gated delta net, TP=2",
        WholeModel(CORE, "gpt.gated_delta_net_job"), Layout(2),
        Gradients("*.out_norm.weight"),
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "moe_aux_loss_tokens", "Router, TP=2+SP†", router(kind="aux_loss"), SP2,
        Gradients("*", factor=1 / 2), grows=True,
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
        reads=(_ATTACH, (_ROUTER, "get_tokens_per_expert_and_token_count")),
    ),
    Case(
        "moe_aux_loss_tokens", "The same with padding†", router(kind="aux_loss", padded=True), SP2,
        Gradients("*", factor=2), variant="padded",
        faulty_on=CORE_0_19,
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "moe_z_loss_tokens", "Router, TP=2+SP†", router(kind="z_loss"), SP2,
        Gradients("*", factor=1 / 2), fixed_on=NEWEST_CORE, grows=True,
    ),
    Case(
        "moe_z_loss_tokens", "The same with padding and a mean loss†",
        router(kind="z_loss", per_token=False, padded=True), SP2,
        Gradients("*"), variant="padded",
    ),
    Case(
        "moe_global_aux_loss_dp", "Router, DP=2†", router(kind="global_aux_loss"), DP2,
        Gradients("*", factor=1 / 2), reads=(_ATTACH,),
        backport=backports.global_aux_loss_times_dp, state_with_the_fix="not_needed",
    ),
    Case(
        "aux_loss_without_count", "Router, TP=2+SP†", router(kind="aux_loss", counted=False), SP2,
        Gradients("*", factor=128),
        backport=partial(backports.aux_loss_over, tokens=128), state_with_the_fix="unsupported",
    ),
    Case(
        "mtp_loss_tokens", "GPT, MTP's mean loss alone, CP=2",
        WholeModel(CORE, "mtp.mtp_with_targets_job"), CP2,
        Gradients("*"), fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
        reads=(("megatron.core.models.gpt.gpt_model", "GPTModel._postprocess"),),
    ),
    Case(
        "mtp_loss_tokens", "The same, at times with no target on a rank",
        WholeModel(CORE, "mtp.gpt_mtp_job", per_token=False), CP2,
        Gradients("*"), variant="empty", fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "dsa_indexer", "The layer, two micro-batches, TP=2+SP†", Rig(CORE, "dsa.run"), SP2,
        Gradients("*", factor=4), fixed_on=NEWEST_CORE,
    ),
    Case(
        "average_in_collective", "The flag on hybrid Megatron-FSDP, 2 x 2 ranks†",
        quadratic(fsdp=True, instances=2, per_token=True, ddp={"average_in_collective": True}),
        Layout(dp=4), Gradients("*", factor=1 / 2), backport=backports.outer_group_sums_per_token,
    ),
    Case(
        "fsdp_grad_groups", "Megatron-FSDP, EP=2 on two ranks†",
        quadratic(fsdp=True), Layout(dp=2, ep=2), Gradients("*expert*"),
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
        reads=((_FSDP, "GradReducePipeline._bucket_group_gradient_reduce"),),
    ),
    Case(
        "fsdp_fused_wgrad", "GPT with tied embeddings on Megatron-FSDP, DP=2",
        fsdp(model={**_FUSED, "is_tied": True}), DP2, Gradients("embedding.*"),
        backport=backports.gpt_fuses_no_weight_gradient,
        reads=((_FSDP, "GradReducePipeline.get_fsdp_buffer"),),
    ),
    Case(
        "fsdp_fused_wgrad", "Untied, with only the optimizer's state sharded",
        fsdp(model=_FUSED, data_parallel_sharding_strategy="optim"), DP2,
        Gradients("output_layer.*", "*.linear_*.weight"), variant="optim",
    ),
    Case(
        "fsdp_meta_buffers", "MoE GPT on Megatron-FSDP, from the meta device†",
        Rig(CORE, "fsdp.router_bias"), Layout(), Values("the router's biases"),
        fixed_on=NEWEST_CORE,
    ),
    Case(
        "fsdp_overlap_sum", "GPT on Megatron-FSDP with only the optimizer's state sharded, DP=2",
        fsdp(data_parallel_sharding_strategy="optim", overlap_grad_reduce=True), DP2,
        Gradients("*"), fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "hybrid_fsdp_sum", "GPT on hybrid Megatron-FSDP, 2 x 2 ranks",
        fsdp(instances=2), Layout(dp=4), Gradients("*"),
        backport=backports.hybrid_fsdp_sums_at_the_end,
    ),
    Case(
        "hybrid_fsdp_sum", "The same with only the optimizer's state sharded",
        fsdp(instances=2, data_parallel_sharding_strategy="optim"), Layout(dp=4), Gradients("*"),
        variant="optim",
    ),
    Case(
        "hybrid_fsdp_scale", "GPT with the optimizer sharded over 2 x 2 ranks, a mean loss",
        optimizer_over_all(model={"calculate_per_token_loss": False}),
        Layout(dp=4), Gradients("*", factor=4),
        faulty_on=CORE_0_19, fixed_on=NEWEST_CORE,
        state_with_the_fix="not_needed", reads=((_FSDP, "_create_hfsdp_helper_buffer"),),
    ),
    Case(
        "hybrid_fsdp_norm", "GPT with the optimizer sharded over 2 x 2 ranks",
        optimizer_over_all(), Layout(dp=4), Norm(), fixed_on=NEWEST_CORE,
    ),
    Case(
        "hybrid_fsdp_norm", "The same at TP=2+SP", optimizer_over_all(), Layout(2, True, dp=4),
        Norm(), variant="tp", faulty_on=NEWEST_CORE,
    ),
    Case(
        "cp_mean_loss", "GPT with a mean loss and prompts, CP=2",
        WholeModel(CORE, "gpt.all_to_all_job", calculate_per_token_loss=False), CP2,
        Gradients("*"), backport=backports.schedule_counts_over_cp, state_with_the_fix="not_needed",
    ),
    Case(
        "torch_fsdp2_per_token", "FSDP2, 12 tokens on three ranks†",
        quadratic(torch_fsdp2=True, per_token=True), Layout(dp=3),
        Gradients("*", factor=4),
        faulty_on=NEWEST_CORE, refused_with="unexpected keyword argument 'force_all_reduce'",
        backport=backports.fsdp2_scales_gradients, state_with_the_fix="not_needed",
    ),
    Case(
        "label_smoothing_vocab", "The loss alone, TP=2†",
        Rig(CORE, "single_layers.label_smoothing"), Layout(2), Gradients("*"),
        backport=backports.loss_smooths_over_all_ranks, state_with_the_fix="not_needed",
    ),
    Case(
        "gathered_logits_loss", "GPT without `parallel_output`, TP=2",
        gpt(gathers_logits=True), Layout(2), Gradients("*", "loss"),
        backport=backports.loss_heeds_parallel_output, state_with_the_fix="not_needed",
    ),
    Case(
        "mla_rotary_key_sum", "GPT with MLA, TP=2", WholeModel(CORE, "gpt.mla_job", num_layers=1),
        Layout(2), Gradients("*.linear_kv_down_proj.*", "*.input_layernorm.*", "embedding.*"),
        backport=backports.mla_sums_rotary_key, state_with_the_fix="not_needed",
    ),
    Case(
        "strided_reduce", "A transposed copy, TP=2†", Rig(CORE, "single_layers.transposed_copy"),
        Layout(2), Gradients("*"), fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "mtp_repeated_z_loss", "Router, one of three depths†", router(kind="z_loss", mtp_depths=3),
        Layout(), Gradients("*", factor=3),
        faulty_on=CORE_0_19, refused_with="cannot repeat an MTP layer",
        backport=backports.z_loss_over_mtp_depths, state_with_the_fix="not_needed",
    ),
    Case(
        "mamba_packed_samples", "The layer on three packed samples†",
        Rig(CORE, "single_layers.packed_mamba"), Layout(), Gradients("*"),
        faulty_on=CORE_0_19, fixed_on=NEWEST_CORE,
    ),
    Case(
        "mtp_embedding_optimizer", "GPT with MTP and `decoupled_lr`, PP=2†",
        Rig(CORE, "optimizers.embedding_update"), Layout(pp=2),
        Values("the embedding's updates"), fixed_on=NEWEST_CORE,
    ),
    Case(
        "mtp_tied_lookup", "GPT with MTP and tied embeddings, PP=2",
        WholeModel(CORE, "optimizers.staged_mtp_job", is_tied=True), Layout(pp=2),
        Gradients("embedding.*"), fixed_on=NEWEST_CORE,
    ),
    Case(
        "resumed_group_rates", "GPT with two rates, saved and loaded†",
        Rig(CORE, "optimizers.resumed_rates"), Layout(),
        Values("the learning rates"),
        fixed_on=NEWEST_CORE, state_with_the_fix="not_needed",
    ),
    Case(
        "resumed_group_rates", "The same without the distributed optimizer†",
        Rig(CORE, "optimizers.resumed_rates", distributed=False), Layout(),
        Crash("doesn't match the size of optimizer's group"), variant="plain",
    ),
    Case(
        "global_aux_loss_sizes", "Router, micro-batches of several sizes†",
        Rig(CORE, "routers.three_steps", kind="global_aux_loss", padded=True), Layout(),
        Gradients("*"),
        backport=backports.global_counts_over_all_tokens, state_with_the_fix="not_needed",
    ),
    Case(
        "mla_rotary_key_sum", "The same at TP=2+SP, with a column-parallel down-projection",
        WholeModel(CORE, "gpt.mla_job", num_layers=1, splits_down_projection=True), SP2,
        Gradients("*.linear_kv_down_proj.*", "*.input_layernorm.*", "embedding.*"), variant="split",
    ),
    Case(
        "recompute_frozen_input", "GPT with a frozen embedding, full recomputation, DP=2",
        WholeModel(CORE, "gpt.frozen_embedding_job"), DP2, Gradients("*.mlp.*"),
        reads=(("megatron.core.transformer.transformer_block", "TransformerBlock.forward"),),
        backport=backports.embedding_output_needs_a_gradient,
    ),
    Case(
        "recompute_frozen_input", "The same with only the MLP recomputed",
        WholeModel(CORE, "gpt.frozen_embedding_job", **_RECOMPUTES_MLP), DP2, Gradients("*.mlp.*"),
        variant="selective",
    ),
    Case(
        "own_tp_group", "GPT on single ranks, under a global TP=2†",
        Rig(CORE, "own_groups.saved_activations"), Layout(2), Gradients("*"),
        backport=backports.activations_are_never_split,
    ),
    Case(
        "own_tp_group", "TP groups that cross the global ones†",
        Rig(CORE, "own_groups.padding_mask"), Layout(2, dp=2),
        Values("the padding mask"), variant="mask",
    ),
    Case(
        "fsdp_dummy_step", "AdamW under `fully_shard`, DP=2†",
        Rig(CORE, "updates.fully_sharded"), DP2,
        Values("the updates"), faulty_on=CORE_0_19, fixed_on=NEWEST_CORE,
    ),
    Case(
        "fsdp_param_groups", "The same with two parameter groups†",
        Rig(CORE, "updates.fully_sharded", has_groups=True), DP2, Values("the updates"),
        backport=backports.fully_shard_keeps_the_groups,
    ),
    Case(
        "offload_stale_grad", "A weight that the second step leaves out†",
        Rig(CORE, "updates.offloaded"), Layout(), Values("the updates", "step[23]"),
        fixed_on=NEWEST_CORE,
    ),
    Case(
        "offload_step_count", "GPT with half of its optimizer offloaded, resumed†",
        Rig(CORE, "offload.resumed", fraction=0.5), Layout(), Values("the updates"),
        fixed_on=NEWEST_CORE,
    ),
    Case(
        "offload_loaded_weights", "GPT with half of its optimizer offloaded, fine-tuned†",
        Rig(CORE, "offload.fine_tuned"), Layout(), Values("the updates"),
        backport=backports.offloading_optimizer_copies_before_its_first_step,
        refused_with="must be used in conjunction with",
    ),
    Case(
        "muon_qkv_split", "GPT with one query group, Muon, TP=2",
        Rig(CORE, "updates.muon_with_one_query_group"), SP2, Values("the updates"),
        faulty_on=CORE_0_19, backport=backports.muon_gathers_a_cut_group,
        refused_with="builds Muon another way|emerging-optimizers",
    ),
    # PEFT
    Case(
        "peft_megatron_lora", "GPT with LoRA, TP=2+SP",
        WholeModel(CORE, "gpt.peft_lora_job"), SP2,
        Crash("KeyError: 'fan_in_fan_out'"), reference_needs_patch=True,
        backport=backports.peft_runs_on_megatron,
        reads=(("peft.tuners.lora.tp_layer", "LoraParallelLinear.forward"),),
    ),
    # Transformer Engine
    Case(
        "sink_cp_grad", "GPT with sinks, CP=2",
        WholeModel(ENGINE, "gpt.all_to_all_job", softmax_type="learnable"), CP2,
        Gradients("*.softmax_offset", factor=2),
        refused_with=r"must be >= 2\.8\.0",
        backport=backports.sinks_return_to_one_rank, state_with_the_fix="not_needed",
    ),
)  # fmt: skip

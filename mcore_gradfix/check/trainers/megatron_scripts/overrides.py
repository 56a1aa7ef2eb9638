"""The settings that a check changes, beyond sizes. They have the names of Megatron-LM's arguments.

A text of names lists settings that are turned off, if the release has them and the job sets them.
"""

from typing import Any

import torch

from ...shrink.megatron_layers import Settings
from ...updates.trajectory import SAVED_AFTER, SCHEDULE, Leg, visible
from ..megatron import GROWING_SCALE, OF_THE_OPTIMIZERS_MEMORY

OF_NO_BEARING = """
    save load pretrained_checkpoint ckpt_convert_format ckpt_step async_save moe_use_upcycling
    exit_on_missing_checkpoint non_persistent_ckpt_type non_persistent_save_interval
    save_wgrads_interval save_dgrads_interval save_params_interval save_activations_interval
    save_tokens_per_expert_interval save_retain_interval logits_save_dir logits_save_directory
    moe_routing_trace_path nccl_communicator_config_path te_precision_config_file
    restore_modelopt_state

    tensorboard_dir wandb_project mlflow_experiment comet_project enable_one_logger otel_enabled
    run_workload_inspector_server enable_ft_package inprocess_restart adlr_autoresume
    profile use_nsys_profiler use_pytorch_profiler record_memory_history log_straggler log_energy
    log_progress log_params_norm log_throughput gpu_sniff_test_interval manual_gc

    data_cache_path path_to_cache per_dataset_sequences_path dataloader_fast_cache_load fim_data
    dataloader_defer_npy_index_mmap persistent_workers data_sharding

    train_samples num_epochs max_steps train_full_dataset iterations_to_skip exit_interval
    exit_duration_in_mins exit_signal_handler phase_transition_iterations rampup_batch_size
    step_batch_size_schedule eval_global_batch_size eval_micro_batch_size full_validation
    eval_context_parallel_size multiple_validation_sets
    check_weight_hash_across_dp_replicas_interval
    check_for_spiky_loss check_for_large_grads check_for_nan_in_loss_and_grad check_for_nan_in_loss
    check_for_nan_in_grad use_tp_pp_dp_mapping

    lr_decay_iters lr_decay_samples lr_warmup_fraction lr_wsd_decay_iters lr_wsd_decay_samples
    step_lr_rescale_schedule embedding_min_norm qk_clip
"""
"""Files, trackers, the data's source, the length of the run, and what changes the weights."""
HOUSEKEEPING: Settings = {
    "rerun_mode": "disabled",
    "lr_decay_style": "constant",
    **dict.fromkeys(("train_iters", "log_interval", "eval_interval"), 1000),
    **dict.fromkeys(("eval_iters", "num_workers"), 0),
    # The weights stay as they are, so that a second step is as exact as the first.
    **dict.fromkeys(("lr", "min_lr", "lr_warmup_init", "moe_router_bias_update_rate"), 0.0),
    **dict.fromkeys(("lr_warmup_iters", "lr_warmup_samples"), 0),
}
"""These two are the same in every check, so a report has them in words and not one by one."""

OF_THE_TOKENIZER = """
    tokenizer_model metadata_path tokenizer_metadata chat_template null_tokenizer_eod_id
"""
BY_CHANCE = """
    attention_dropout hidden_dropout moe_input_jitter_eps moe_router_force_biased
    moe_router_force_load_balancing
"""
NUMBER_FORMATS = """
    fp8 fp4 fp8_param_gather fp8_param fp4_param_gather fp4_param quant_recipe logit_dtype
    reuse_grad_buf_for_mxfp8_param_ag first_last_layers_bf16 keep_fp8_transpose_cache
    moe_router_padding_for_fp8 moe_router_padding_for_quantization fp16 fp16_lm_cross_entropy
    loss_scale use_precision_aware_optimizer optimizer_cpu_offload
"""
NEEDS_THE_REAL_SIZE = """
    enable_cuda_graph external_cuda_graph optimizer_cuda_graph cuda_graph_impl cuda_graph_scope
    cuda_graph_modules cuda_graph_scope_deprecated te_rng_tracker use_te_rng_tracker
    tp_comm_overlap tp_comm_overlap_cfg microbatch_group_size_per_vp_stage
"""
"""Or more steps than a check takes."""
NEEDS_HALF_PRECISION = """
    fp32_residual_connection grad_reduce_in_bf16 use_flash_attn cross_entropy_loss_fusion
    ddp_reduce_scatter_with_fp32_accumulation reduce_scatter_with_fp32_accumulation
"""
"""The fused cross entropy rounds to bf16 in any dtype."""
NEEDS_A_DEVICE = """
    moe_permute_fusion moe_router_fusion moe_enable_deepep moe_megakernel_backend use_fused_mhc
    use_transformer_engine_op_fuser use_te_activation_func use_flash_attn dsa_kernel_backend
    cross_entropy_loss_fusion batch_invariant_mode cpu_offloading cpu_offloading_num_layers
    fine_grained_activation_offloading offload_modules nccl_ub fsdp_manual_registration use_sharp
    sharp_enabled_group symmetric_ar_type use_ring_exchange_p2p high_priority_stream_groups
    pipeline_model_parallel_comm_backend
"""
CANNOT_BE_JUDGED = {
    "a capacity for the experts, which drops other tokens on each layout": """
        moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_pad_expert_input_to_capacity
    """,
    "packing that depends on the layout": """
        hybrid_context_parallel dynamic_context_parallel sequence_packing_scheduler
    """,
    "hierarchical CP": "hierarchical_context_parallel_sizes",
    "weights that are sharded beyond TP": """
        tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards
        expert_tensor_parallel_num_weight_shards
    """,
    "distillation, which needs the teacher's files": """
        logits_load_dir logits_load_directory export_kd_teacher_load
    """,
}
"""They keep the job from passing."""
NOT_IN_THE_REFERENCE = """
    use_distributed_optimizer num_distributed_optimizer_instances use_megatron_fsdp use_custom_fsdp
    expert_num_distributed_optimizer_instances use_torch_fsdp2 outer_dp_sharding_strategy
    fsdp_double_buffer fsdp_manual_registration nccl_ub use_sharp init_model_with_meta_device
    ckpt_format ddp_average_in_collective average_in_collective gradient_accumulation_fusion

    overlap_grad_reduce overlap_param_gather align_param_gather overlap_p2p_comm
    overlap_param_gather_with_optimizer_step overlap_p2p_comm_warmup_flush delay_wgrad_compute
    overlap_moe_expert_parallel_comm overlap_dispatch_backward_with_experts_wgrad mtp_standalone
    ep_overlap_early_attn_memory_release moe_shared_expert_overlap moe_enable_deepep
    defer_embedding_wgrad_compute

    recompute_activations recompute_granularity recompute_method recompute_num_layers
    recompute_modules moe_layer_recompute distribute_saved_activations cpu_offloading
    cpu_offloading_num_layers fine_grained_activation_offloading offload_modules
"""

_WHEN_OFF: Settings = {
    "cuda_graph_impl": "none",
    "ckpt_format": "torch_dist",
    "outer_dp_sharding_strategy": "no_shard",
    "num_distributed_optimizer_instances": 1,
    "cpu_offloading_num_layers": 0,
    **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0.0),
}
_LEAST_WEIGHTS = {
    "moe_aux_loss_coeff": 0.1,
    "moe_z_loss_coeff": 0.01,
    "dsa_indexer_loss_coeff": 0.1,
}
_OPTIMIZERS_DTYPES = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
_FSDP_DTYPES = tuple(f"megatron_fsdp_{n}_dtype" for n in ("main_params", "main_grads", "grad_comm"))


def turned_off(real: Settings, *texts: str) -> dict[str, Any]:
    """Those that are on, each with the value that stands for off."""
    on = (
        name for name in " ".join(texts).split() if real.get(name) not in (None, 0, [], "none", ())
    )
    nothing = {bool: False, list: []}
    new = {name: _WHEN_OFF.get(name, nothing.get(type(real[name]))) for name in on}
    return {name: value for name, value in new.items() if value != real[name]}


def precision(real: Settings, bf16: bool) -> dict[str, Any]:
    dtype = torch.bfloat16 if bf16 else torch.float32
    new = {"bf16": bf16, "params_dtype": dtype, "pipeline_dtype": dtype, "autocast_dtype": None}
    new["enable_autocast"] = False
    for name in filter(real.get, _OPTIMIZERS_DTYPES + _FSDP_DTYPES * (not bf16)):
        new[name] = "fp32" if isinstance(real[name], str) else torch.float32
    return new


def for_updates(real: Settings, leg: Leg) -> dict[str, Any]:
    """The job's own rates, on a short schedule, and a checkpoint."""
    rates = (name for name in real if name == "lr" or name.endswith("_lr"))
    new: dict[str, Any] = {n: visible(real[n]) for n in rates if type(real[n]) is float}
    new |= {"train_iters": SCHEDULE, "lr_decay_style": "linear"}
    new |= dict.fromkeys(("finetune", "no_load_optim", "no_load_rng"), False) | {"load_optim": True}
    if leg.reference:
        new |= {name: real[name] for name in OF_THE_OPTIMIZERS_MEMORY if name in real}
    if real.get("fp16"):
        new |= {"fp16": True, "bf16": False, "loss_scale": real.get("loss_scale"), **GROWING_SCALE}
        new |= dict.fromkeys(("params_dtype", "pipeline_dtype"), torch.float16)
    if leg.saves:
        new |= {"save": str(leg.checkpoints), "save_interval": SAVED_AFTER}
    return new | ({"load": str(leg.checkpoints)} if leg.resumes else {})


def loss_weights(real: Settings) -> dict[str, Any]:
    """An auxiliary loss that the job has is made large enough for its faults to show."""

    def raised(weight: Any, least: float) -> Any:
        if isinstance(weight, list):
            return [raised(each, least) for each in weight]
        return weight and max(weight, least)

    return {n: raised(real[n], least) for n, least in _LEAST_WEIGHTS.items() if real.get(n)}

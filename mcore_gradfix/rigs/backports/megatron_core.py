"""Fixes for the cases on megatron-core."""

import sys
from typing import Any

from ..rewriting import edit, replace


def global_aux_loss_times_dp() -> None:
    dp = "(self.tp_dp_cp_group.size() / self.tp_cp_group.size())"
    edits = {
        "probs = self.attach": f"global_aux_loss *= {dp}\nprobs = self.attach",
        "valid_token_count=local_num_tokens": f"valid_token_count=total_num_tokens / {dp}",
    }
    edit("megatron.core.transformer.moe.router", "TopKRouter._apply_global_aux_loss", edits)


def aux_loss_over(tokens: int) -> None:
    call = "MoEAuxLossAutoScaler.set_loss_scale"
    edits = {f"{call}(loss_scale)": f"{call}(loss_scale / {tokens})"}
    edit("megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss", edits)


def schedule_counts_over_cp() -> None:
    line = "output_tensor /= torch.clamp(num_tokens, min=1)"
    over_all = (
        "total = num_tokens.clone()",
        "torch.distributed.all_reduce(total, group=parallel_state.get_context_parallel_group())",
        "output_tensor /= total.clamp(min=1) / cp_group_size",
    )
    module = "megatron.core.pipeline_parallel.schedules"
    edit(module, "forward_step_calc_loss", {line: "\n".join(over_all)})


def gpt_fuses_no_weight_gradient() -> None:
    from megatron.core.models.gpt import GPTModel

    build = GPTModel.__init__

    def build_unfused(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config.gradient_accumulation_fusion = False
        build(model, config, *args, **kwargs)

    GPTModel.__init__ = build_unfused


def hybrid_fsdp_sums_at_the_end() -> None:
    """Unless `no_sync` has told it of a last micro-batch."""
    line = "self.attach_grad_to_optimizer_state()"
    summing = (
        "is_left = not hasattr(self, 'is_last_microbatch')",
        "groups = self.param_and_grad_buffer.parameter_groups * is_left",
        "outer = self.dist_index.get_outer_fsdp_group()",
        "for each in groups: torch.distributed.all_reduce(each.main_grad_buffer.data, group=outer)",
        line,
    )
    module = "megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp"
    edit(module, "MegatronFSDP.finish_grad_sync", {line: "\n".join(summing)})


def fsdp2_scales_gradients() -> None:
    def scale_gradients(self: Any, scaling_factor: Any) -> None:
        for parameter in self.module.parameters():
            parameter.grad.mul_(float(scaling_factor) * self.process_group.size())

    module = "megatron.core.distributed.torch_fully_sharded_data_parallel"
    replace(module, "TorchFullyShardedDataParallel.scale_gradients", scale_gradients)


def peft_runs_on_megatron() -> None:
    edits = {'if megatron_kwargs["fan_in_fan_out"]': "if config.fan_in_fan_out"}
    edit("peft.tuners.lora.model", "dispatch_megatron", edits)
    config, stored = (
        'parallel_linear_kwargs["megatron_config"]',
        "self.lora_B[adapter_name] = lora_b",
    )
    settings = (
        stored,
        "self.lora_bias[adapter_name] = False",
        "plain = lora_b if self.is_parallel_a else lora_a",
        "plain.weight.sequence_parallel = megatron_config.sequence_parallel",
    )
    edits = {config: "self.get_base_layer().config", stored: "\n".join(settings)}
    edit("peft.tuners.lora.tp_layer", "LoraParallelLinear.update_layer", edits)
    unpacked = "first = lambda out: out[0] if isinstance(out, tuple) else out\n"
    unpacked += "result = result + first(lora_B(first(lora_A(dropout(x))))) * scaling"
    edits = {"result = result + lora_B(lora_A(dropout(x))) * scaling": unpacked}
    edit("peft.tuners.lora.tp_layer", "LoraParallelLinear.forward", edits)


def sinks_return_to_one_rank() -> None:
    module = "transformer_engine.pytorch.attention.dot_product_attention.context_parallel"
    line = "torch.cuda.current_stream().wait_stream(cp_stream)"
    own = "output.view(cp_size, -1)[torch.arange(cp_size) != cp_group.rank()] = 0"
    edit(module, "flash_attn_a2a_communicate_softmax_offset", {line: f"{line}\n{own}"})


def mla_sums_rotary_key() -> None:
    line = "kv_compressed = self.kv_layernorm(kv_compressed)"
    summed = "k_pos_emb = tensor_parallel.copy_to_tensor_model_parallel_region(k_pos_emb)"
    module = "megatron.core.transformer.multi_latent_attention"
    edit(module, "MLASelfAttention.get_query_key_value_tensors", {line: f"{summed}\n{line}"})


def z_loss_over_mtp_depths() -> None:
    line = "z_loss = z_loss_func("
    divided = "moe_z_loss_coeff /= self.config.mtp_num_layers or 1"
    edit(
        "megatron.core.transformer.moe.router",
        "TopKRouter.apply_z_loss",
        {line: f"{divided}\n{line}"},
    )


def outer_group_sums_per_token() -> None:
    module = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
    line = "if ddp_config.average_in_collective:"
    edits = {line: f"{line[:-1]} and gbuf.gradient_scaling_factor is not None:"}
    edit(module, "GradReducePipeline._bucket_group_gradient_reduce", edits)


def loss_smooths_over_all_ranks() -> None:
    line = "mean_log_probs = log_probs.mean(dim=-1)"
    edits = {
        "vocab_size = exp_logits.size(-1)": "vocab_size = exp_logits.size(-1) * world_size",
        line: "mean_log_probs = log_probs.sum(dim=-1) / vocab_size\n"
        "torch.distributed.all_reduce(mean_log_probs, group=get_tensor_model_parallel_group())",
    }
    edit("megatron.core.tensor_parallel.cross_entropy", "_VocabParallelCrossEntropy.forward", edits)


def loss_heeds_parallel_output() -> None:
    line = "labels = labels.transpose(0, 1).contiguous()"
    scattered = (
        "if not self.parallel_output:",
        "    logits = tensor_parallel.scatter_to_tensor_model_parallel_region(logits)",
    )
    module = "megatron.core.models.common.language_module.language_module"
    edit(
        module, "LanguageModule.compute_language_model_loss", {line: "\n".join((line, *scattered))}
    )


def backward_scatters_the_norms_gradient() -> None:
    line = "dgrad = dgrad.view(inputmat.shape)"
    added = (
        "if ctx.return_layernorm_output_gathered:",
        "    own, _ = reduce_scatter_along_first_dim(grad_outputs[1].contiguous(), ctx.tp_group)",
        "    dgrad = dgrad + own.view_as(dgrad)",
    )
    module = "transformer_engine.pytorch.module.layernorm_linear"
    edit(module, "_LayerNormLinear.backward", {line: "\n".join((line, *added))})


def global_counts_over_all_tokens() -> None:
    counts = "self.global_tokens_per_expert"
    edits = {
        f"{counts} / self.ga_steps": f"{counts} * global_tokens_per_expert.sum() / {counts}.sum()"
    }
    edit("megatron.core.transformer.moe.router", "TopKRouter._apply_global_aux_loss", edits)


def embedding_output_needs_a_gradient() -> None:
    module = "megatron.core.models.common.embeddings.language_model_embedding"
    edits = {"return embeddings": "return embeddings.requires_grad_()"}
    edit(module, "LanguageModelEmbedding.forward", edits)


def activations_are_never_split() -> None:
    from megatron.core import tensor_parallel

    checkpoint = tensor_parallel.checkpoint
    tensor_parallel.checkpoint = lambda function, _, *args: checkpoint(function, False, *args)


def muon_gathers_a_cut_group() -> None:
    """It tags every fused weight, and `orthogonalize` gathers those that it cannot split."""
    import megatron.core.optimizer as optimizers

    tagging = {"if param.shape[0] % sum(qkv_split_shapes) == 0:": "if True:"}
    edit(optimizers.__name__, "_get_megatron_emerging_optimizer", tagging)
    line = "grad_shape = grad.shape"
    gather = f"""rows = len(grad)
if rows % sum(p.qkv_split_shapes):
    parts = [torch.empty_like(grad) for _ in range(tp_group.size())]
    torch.distributed.all_gather(parts, grad, tp_group)
    grad, partition_dim = torch.cat(parts), None
{line}"""
    own = ".view(grad_shape).split(rows)[tp_group.rank() * (rows != grad_shape[0])]"
    edits = {line: gather, ".view(grad_shape)": own}
    edit(f"{optimizers.__name__}.emerging_optimizers", "TensorParallelMuon.orthogonalize", edits)


def fully_shard_keeps_the_groups() -> None:
    """By their sizes, since they are in the model's order here."""
    package = "megatron.core.distributed.fsdp.src.megatron_fsdp"
    regroup = """sharded = iter(model.parameters())
for group in optimizer.param_groups:
    group["params"] = [next(sharded) for _ in group["params"]]"""
    adding = 'optimizer.add_param_group({"params": model.parameters()})'
    edit(
        f"{package}.fully_shard",
        "fully_shard",
        {"optimizer.param_groups.clear()": regroup, adding: ""},
    )
    replace(package, "fully_shard", sys.modules[f"{package}.fully_shard"].fully_shard)


_HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer"


def offloading_optimizer_copies_before_its_first_step() -> None:
    line = "if isinstance(self.optimizer, HybridDeviceOptimizer):"
    edit(
        _DISTRIBUTED, "DistributedOptimizer._copy_model_params_to_main_params", {line: "if False:"}
    )
    line = "self._sync_hdo_param_groups_to_sub_optimizers()"
    copies = "[c.data.copy_(p) for p, c in self.param_to_inner_param.items() if not self.state]"
    edit(_HYBRID, "HybridDeviceOptimizer.step", {line: f"{copies}\n{line}"})

"""Releases that do not exist yet: each function puts one fix into the installed code of a rank."""

import sys
from typing import Any

from .rewriting import edit, replace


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


def peft_saves_tied_output() -> None:
    line = "peft_config = self.peft_config[adapter_name]"
    edits = {line: f"{line}\npeft_config.modules_to_save.append('output_layer')"}
    edit("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", edits)


def sinks_return_to_one_rank() -> None:
    module = "transformer_engine.pytorch.attention.dot_product_attention.context_parallel"
    line = "torch.cuda.current_stream().wait_stream(cp_stream)"
    own = "output.view(cp_size, -1)[torch.arange(cp_size) != cp_group.rank()] = 0"
    edit(module, "flash_attn_a2a_communicate_softmax_offset", {line: f"{line}\n{own}"})


def bailing_gathers_sequence() -> None:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    module = "mcore_bridge.model.gpts.bailing_hybrid"
    vars(sys.modules[module]).update(
        gather_from_sequence_parallel_region=gather_from_sequence_parallel_region, places=_places
    )
    start, end = "query = query.transpose(0, 1)", "return core_attn_out.transpose(0, 1)"
    gather = (
        "cp = self.pg_collection.cp",
        "order = places(len(query), cp.size())",
        "whole = lambda x: gather_from_sequence_parallel_region(x.contiguous(), group=cp)",
        "in_order = order.flatten().argsort()",
        "query, key, value = (whole(x)[in_order] for x in (query, key, value))",
        start,
    )
    edits = {start: "\n".join(gather), end: f"{end}[order[cp.rank()]]"}
    edit(module, "LinearAttention._forward_core_attention", edits)


def _places(length: int, cp: int) -> Any:
    """For each CP rank, where its tokens lie in a sequence that is not packed."""
    import torch

    chunks = torch.arange(length * cp).view(2 * cp, -1)
    return torch.cat((chunks[:cp], chunks[cp:].flip(0)), 1)


def mtp_shifts_positions_across_cp() -> None:
    from mcore_bridge.utils import reconstruct_tensor_cp, split_cp_inputs

    def shift_across_cp(table: Any, depth: int) -> Any:
        return split_cp_inputs(reconstruct_tensor_cp(table, None, 0).roll(-depth, 0), None, 0)

    module = "mcore_bridge.model.modules.mtp_layer"
    vars(sys.modules[module]).update(shift_across_cp=shift_across_cp)
    edits = {
        f"torch.roll({table}, shifts=-layer_number, dims=0)": (
            f"shift_across_cp({table}, layer_number)"
        )
        for table in ("rotary_pos_emb", "v")
    }
    edit(module, "MultiTokenPredictionLayer.forward", edits)


def sparse_not_predivided() -> None:
    edits = {"self.gradient_predivide_factor()": "1.0"}
    edit("deepspeed.runtime.engine", "DeepSpeedEngine.sparse_allreduce", edits)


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


def deepstack_is_summed() -> None:
    line = "visual_pos_masks = visual_pos_masks.transpose(0, 1)"
    summed = (
        "from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region",
        "deepstack_visual_embeds = copy_to_tensor_model_parallel_region(deepstack_visual_embeds)",
    )
    module = "mcore_bridge.model.mm_gpts.qwen3_vl"
    edit(module, "Qwen3VL_Vit._get_inputs_embeds", {line: "\n".join((line, *summed))})


def absorbed_mla_merges_adapters() -> None:
    module = "megatron.core.transformer.experimental_attention_variant.absorbed_mla"
    line = "kv_up_weight = self.linear_kv_up_proj.weight.view("
    merged = (
        "layer = self.linear_kv_up_proj",
        "product = layer.lora_B['default'].weight @ layer.lora_A['default'].weight",
        "kv_up_weight = (layer.weight + layer.scaling['default'] * product).view(",
    )
    edit(module, "AbsorbedMLASelfAttention._get_kv_up_weights", {line: "\n".join(merged)})

"""Fixes for the cases on mcore-bridge."""

import sys
from typing import Any

from ..rewriting import edit


def peft_saves_tied_output() -> None:
    line = "peft_config = self.peft_config[adapter_name]"
    edits = {line: f"{line}\npeft_config.modules_to_save.append('output_layer')"}
    edit("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", edits)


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

"""Fixes for the cases on mcore-bridge."""

import sys
from typing import Any

from ..rewriting import edit, replace

_BRIDGE, _GEMMA4 = "mcore_bridge.bridge.gpt_bridge", "mcore_bridge.model.mm_gpts.gemma4"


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


def mtp_shifts_the_gathered_embeddings() -> None:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
    from torch.nn.functional import pad

    def shift_whole(own: Any, cp_group: Any, **_: Any) -> tuple[Any, None]:
        own = own.transpose(0, 2).contiguous()
        order = _places(len(own), cp_group.size())
        whole = gather_from_sequence_parallel_region(own, group=cp_group)[order.flatten().argsort()]
        return pad(whole[1:], (0, 0, 0, 0, 0, 1))[order[cp_group.rank()]].transpose(0, 2), None

    module = "mcore_bridge.model.modules.mtp_layer"
    vars(sys.modules[module]).update(shift_whole=shift_whole)
    edits = {"decoder_input, _ = roll_tensor(": "decoder_input, _ = shift_whole("}
    edit(module, "MultiTokenPredictionLayer._get_embeddings", edits)


def _edit_gemma4s_forward(edits: dict[str, str]) -> None:
    without_its_class = {"super()": "super(Gemma4TextGPTModel, self)"}
    edit(_GEMMA4, "Gemma4TextGPTModel.forward", edits | without_its_class)


def gemma4_divides_the_norms_gradient() -> None:
    line = "inputs_embeds = decoder_input"
    divided = (
        "tp, norm = self.config.tensor_model_parallel_size, self.per_layer_projection_norm",
        "vars(norm).get('divides') or norm.weight.register_hook(lambda grad: grad / tp)",
        "norm.divides = True",
    )
    _edit_gemma4s_forward({line: "\n".join((line, *divided))})


def gemma4_cuts_its_tokens() -> None:
    line = "inputs_embeds = decoder_input"
    cut = (
        "from mcore_bridge.utils import split_cp_inputs",
        "bounds = kwargs['packed_seq_params'].cu_seqlens_q",
        "llm_input_ids = split_cp_inputs(llm_input_ids, bounds, 1)",
    )
    _edit_gemma4s_forward({line: "\n".join((line, *cut))})


def gemma4_packs_what_it_receives() -> None:
    line = "per_layer_inputs, shared_kv_states = self.unpack_pp_input()"
    packed = "shared_kv_states = {k: [x[:, 0] for x in v] for k, v in shared_kv_states.items()}"
    _edit_gemma4s_forward({line: f"{line}\n{packed}"})


def recomputation_keeps_the_graph() -> None:
    from torch.utils.checkpoint import checkpoint

    def not_reentrant(function: Any, _: bool, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False)

    module = "mcore_bridge.model.modules.transformer_block"
    vars(sys.modules[module]).update(not_reentrant=not_reentrant)
    edits = {"return tensor_parallel.checkpoint(": "return not_reentrant("}
    edit(module, "TransformerBlock._checkpointed_forward", edits)


def experts_are_loaded_outputs_first() -> None:
    edit(_BRIDGE, "GPTBridge._get_need_transpose", {"'qwen3_vl_moe', ": ""})


def nemotron_converts_dense_layers_with_the_mixers() -> None:
    line = "layer_type = self._get_layer_type(layer_idx)"
    dense = (
        "if layer_type == 'mlp':",
        "    self._set_mlp_state(mg_layer.mlp, hf_state_dict, 'mixer.', layer_idx, to_mcore)",
        "    keys = 'mlp.linear_fc1.layer_norm_weight', hf_state_dict, 'norm.weight'",
        "    self._set_state_dict(mg_layer, *keys, to_mcore)",
    )
    module = "mcore_bridge.model.gpts.nemotron_h"
    edit(module, "NemotronHBridge._set_layer_attn", {line: "\n".join((line, *dense))})


def softmax_routers_take_a_bias() -> None:
    import torch

    def choose(logits: Any, topk: int, *_: Any, expert_bias: Any, **__: Any) -> tuple[Any, Any]:
        scores = logits.softmax(-1)
        chosen = (scores + expert_bias).topk(topk).indices
        is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True)
        return torch.nn.functional.normalize(scores * is_chosen, p=1, dim=-1), is_chosen

    replace("megatron.core.transformer.moe.router", "topk_routing_with_score_function", choose)
    line = "hf_gate_key = self.hf_gate_key"
    loaded = (
        "(bias,) = (v.load() for k, v in hf_state_dict.items() if 'e_score_correction' in k)",
        "mg_mlp.router.expert_bias = bias.flatten().to(mg_mlp.router.weight.device)",
    )
    edit(_BRIDGE, "GPTBridge._set_router", {line: "\n".join((line, *loaded))})


def packed_batches_get_a_padding_mask() -> None:
    import torch
    from mcore_bridge.utils import split_cp_inputs

    def mask_of(model: Any, packing: Any) -> Any:
        bounds, tp = packing.cu_seqlens_q, model.pg_collection.tp
        whole = torch.ones(1, int(bounds[-1]), dtype=torch.bool, device=bounds.device)
        for start, length in zip(bounds.tolist(), packing.seq_lens.tolist(), strict=False):
            whole[:, start : start + length] = False
        return split_cp_inputs(whole, bounds, 1).chunk(tp.size(), 1)[tp.rank()]

    module, line = "mcore_bridge.model.gpt_model", "full_attention_mask = attention_mask"
    vars(sys.modules[module]).update(mask_of=mask_of)
    masked = "extra_block_kwargs['padding_mask'] = mask_of(self, packed_seq_params)"
    edit(module, "GPTModel.forward", {line: f"{line}\n{masked}"})


def loader_draws_the_head() -> None:
    drawn = (
        "import torch",
        "head, generator = model.output_layer.weight.data, torch.Generator().manual_seed(0)",
        "head.copy_(torch.randn(head.shape, generator=generator))",
        "return model",
    )
    module = "mcore_bridge.model.register"
    edit(module, "ModelLoader.build_model", {"return model": "\n".join(drawn)})


def only_what_is_cut_is_padded() -> None:
    edit(_BRIDGE, "GPTBridge._split_tp", {"if is_embedding:": "if is_embedding and tp_dim == 0:"})


def lora_is_drawn_whole_from_one_seed() -> None:
    import torch
    from megatron.core import parallel_state

    def draw(layer: Any, weight: Any) -> None:
        shards = layer.tp_size if layer.is_parallel_a else 1
        generator = torch.Generator().manual_seed(len(weight))
        whole = torch.randn(len(weight), weight.shape[1] * shards, generator=generator)
        own = whole.chunk(shards, 1)[parallel_state.get_tensor_model_parallel_rank() % shards]
        weight.data.copy_(own * whole.shape[1] ** -0.5)

    module = "mcore_bridge.tuners.lora"
    vars(sys.modules[module]).update(draw=draw)
    edits = {"nn.init.kaiming_uniform_(weight_a, a=math.sqrt(5))": "draw(self, weight_a)"}
    edit(module, "LoraParallelLinear.reset_lora_parameters", edits)


def the_top_of_the_config_decides_on_tying() -> None:
    edits = {"if value is not None:": "if tie_word_embeddings is None:"}
    edit("mcore_bridge.config.parser", "_get_tie_word_embeddings", edits)

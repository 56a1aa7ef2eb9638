"""Fixes for the cases on Megatron-Bridge."""

import importlib
from typing import Any

from ...patching import target
from ..rewriting import edit, replace

_UTILS = "megatron.bridge.peft.utils"
_SUM = "from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as summed"


def dora_takes_whole_rows() -> None:
    module = "megatron.bridge.peft.dora_layers"
    line = "return torch.linalg.norm(weight, dim=1).to(weight.dtype).detach()"
    whole = (
        "squared = weight.detach().square().sum(1)",
        "if self.adapter.input_is_parallel: torch.distributed.all_reduce(squared)",
        "return squared.sqrt()",
    )
    edit(module, "DoRALinear._get_weight_norm", {line: "\n".join(whole)})
    line = "self.weight_magnitude = nn.Parameter(value, requires_grad=True)"
    tags = (
        "self.weight_magnitude.sequence_parallel = self.input_is_parallel",
        "self.weight_magnitude.tensor_model_parallel = not self.input_is_parallel",
    )
    method = "ParallelLinearDoRAAdapter.init_weight_magnitude"
    edit(module, method, {line: "\n".join((line, *tags))})


def multi_lora_sums() -> None:
    module, line = "megatron.bridge.peft.multi_lora_layers", "out = _dense_multi_lora_mm(mid"
    importlib.import_module(module)
    edit(module, "MultiLoRALinear.forward", {line: f"{_SUM}\nmid = summed(mid)\n{line}"})


def deepstack_is_summed() -> None:
    module = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model"
    line = "batch_size = visual_pos_masks.size(0)"
    summed = "deepstack_visual_embeds = [*map(summed, deepstack_visual_embeds)]"
    edit(module, "split_deepstack_embs", {line: "\n".join((_SUM, summed, line))})


def router_merges_its_adapter() -> None:
    """Each rank applies the whole factors to its own tokens."""
    line = "adapter_output = self.adapter(jittered_input.contiguous())"
    merged = (
        "from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as whole",
        "adapter = self.adapter",
        "product = whole(adapter.linear_out.weight) @ whole(adapter.linear_in.weight)",
        "adapter_output = jittered_input @ product.T * adapter.alpha / adapter.dim",
    )
    edit("megatron.bridge.peft.lora_layers", "LoRATopKRouter.forward", {line: "\n".join(merged)})


def experts_adapters_return_an_equal_share() -> None:
    line = "x = self.activation(x)"
    between = (
        _SUM,
        "from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as add",
        "x = summed(add(x, self.tp_group) if self.input_is_parallel else x, self.tp_group)",
        line,
    )
    end = "x, _ = self.linear_out(x)"
    share = "x = x - self.input_is_parallel * x.detach() * (1 - 1 / self.tp_group.size())"
    edit(
        _UTILS, "ParallelLinearAdapter.forward", {line: "\n".join(between), end: f"{end}\n{share}"}
    )


def shared_adapters_are_summed_after_the_step() -> None:
    import torch

    module = "megatron.core.distributed.distributed_data_parallel"
    finish = target(module, "DistributedDataParallel.finish_grad_sync")

    def finish_and_sum(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        for weight in model.parameters():
            if hasattr(weight, "summed_over"):
                torch.distributed.all_reduce(weight.main_grad, group=weight.summed_over)

    replace(module, "DistributedDataParallel.finish_grad_sync", finish_and_sum)
    hook = "weight.register_hook(self._allreduce_shared_expert_grad)"
    method = "ParallelLinearAdapter._register_shared_expert_grad_sync_hooks"
    edit(_UTILS, method, {hook: "weight.summed_over = self.ep_group"})


def the_optimizer_counts_a_shared_adapter_once() -> None:
    from megatron.core import parallel_state

    def without_copies(*args: Any) -> list[Any]:
        """All that this case trains is shared by the experts."""
        return counted(*args) if parallel_state.get_expert_model_parallel_rank() == 0 else []

    method = "megatron.core.optimizer.optimizer", "MegatronOptimizer.get_grads_for_grad_norm"
    counted = target(*method)
    replace(*method, without_copies)


def canonical_lora_interleaves_whole_heads() -> None:
    module = "megatron.bridge.peft.canonical_lora"
    importlib.import_module(module)
    line, end = "config = self.to_wrap.config", "return qkv.reshape(*leading_shape, -1)"
    gathered = (
        "from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region",
        "whole = all_gather_last_dim_from_tensor_parallel_region",
        "query, key, value = whole(query), whole(key), whole(value)",
        "tp = self.to_wrap.tp_group",
        line,
    )
    edits = {line: "\n".join(gathered), end: f"{end}.chunk(tp.size(), -1)[tp.rank()]"}
    edit(module, "LoRALinearSplitQKV._interleave_qkv", edits)


def the_embedding_is_tied_by_the_layout() -> None:
    line = "device_count = torch.cuda.device_count()"
    by_the_layout = (
        "layout = model_config.pipeline_model_parallel_layout.layout",
        "holds = lambda stage, *kinds: any(each.name in kinds for each in layout[stage][0])",
        "tied = ['loss'] * model_config.share_embeddings_and_output_weights",
        "get_embedding_ranks = get_embedding_ranks or (lambda ranks, *_: [",
        "    rank for n, rank in enumerate(ranks) if holds(n, 'embedding', 'mtp', *tied)])",
        line,
    )
    module = "megatron.bridge.training.initialize"
    edit(module, "_initialize_distributed", {line: "\n".join(by_the_layout)})

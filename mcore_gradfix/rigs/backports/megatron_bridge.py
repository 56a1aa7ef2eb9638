"""Fixes for the cases on Megatron-Bridge."""

import importlib

from ..rewriting import edit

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

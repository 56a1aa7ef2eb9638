"""Fixes for the cases on verl."""

import importlib

from ..rewriting import edit


def last_rank_counts_the_rest() -> None:
    module = "verl.workers.engine.megatron.transformer_impl"
    importlib.import_module(module)
    line = "local_num_tokens = (self._routed_num_tokens(data) // cp_size).to(torch.int)"
    rest = (
        "if mpu.get_context_parallel_rank() == cp_size - 1:",
        "    local_num_tokens += self._routed_num_tokens(data) % cp_size",
    )
    method = "MegatronEngineWithLMHead.postprocess_micro_batch_func"
    edit(module, method, {line: "\n".join((line, *rest))})


def model_is_given_a_mask() -> None:
    line = "if router_padding_mask is not None:"
    masked = "router_padding_mask = preprocess_thd_engine(torch.ones_like(input_ids))[0] == 0"
    module = "verl.models.mcore.model_forward"
    edit(module, "gptmodel_forward_model_engine", {line: f"{masked}\n{line}"})

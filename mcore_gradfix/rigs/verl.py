"""A model of Megatron-Bridge's under verl's own packing and forward pass."""

import dataclasses
import types
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from verl.models.mcore import model_forward

from ..harness.accelerator import on_device
from ..harness.batches import Batches
from ..harness.layout import Layout
from ..harness.megatron_bridge import bridge_job
from ..harness.runs import Patches, Run
from ..harness.trainer import Job
from .megatron_bridge import hf_config
from .steps import compared, drawn

_SAMPLES = ((5, 10), (7, 3, 4))


def packed_job(model_type: str, **overrides: Any) -> Job:
    config = hf_config(model_type)

    def token_losses(model: Any, number: int) -> Tensor:
        generator = torch.Generator().manual_seed(number)
        samples = [torch.randint(2, 60, (n,), generator=generator) for n in _SAMPLES[number]]
        tokens = torch.nested.as_nested_tensor(on_device(samples), layout=torch.jagged)

        def losses(logits: Tensor, label: Tensor) -> dict[str, Tensor]:
            return {"loss": tensor_parallel.vocab_parallel_cross_entropy(logits, label)}

        output = model_forward.gptmodel_forward_model_engine(
            model, tokens, {}, losses, {"label": tokens}
        )
        each = output["loss"].unbind()  # a sample's last label is another's, or padding
        return torch.cat([sample[:-1] for sample in each])

    fields: dict[str, Any] = {"attention_dropout": 0.0, "moe_aux_loss_coeff": 0.1, **overrides}
    job = bridge_job(config, batches=Batches(config.vocab_size), own_trainer=False, **fields)
    return dataclasses.replace(job, token_losses=token_losses)


def counted_job(model_type: str) -> Job:
    """Under per-token loss, with the sum and the count that verl's engine gives to Megatron."""
    from tensordict import TensorDict
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

    tokens = sum(map(sum, _SAMPLES))

    def summed(losses: Tensor, number: int) -> tuple[Tensor, Tensor]:
        engine = object.__new__(MegatronEngineWithLMHead)
        engine.tf_config = types.SimpleNamespace(calculate_per_token_loss=True)
        engine.engine_config = types.SimpleNamespace(
            context_parallel_size=parallel_state.get_context_parallel_world_size(),
            dynamic_context_parallel=False,
            use_remove_padding=True,
        )
        samples = [losses.new_zeros(length) for length in _SAMPLES[number]]
        ids = torch.nested.as_nested_tensor(samples, layout=torch.jagged)
        data = TensorDict({"input_ids": ids}, batch_size=len(samples))
        assign_non_tensor(data, routed_num_tokens=tokens, num_micro_batch=len(_SAMPLES))
        loss, count, _ = engine.postprocess_micro_batch_func(
            {}, data, False, lambda **_: (losses.sum() / tokens, {})
        )
        return loss, count

    job = packed_job(model_type, calculate_per_token_loss=True)
    return dataclasses.replace(job, summed=summed)


def critic(layout: Layout, patches: Patches) -> Run:
    """The gradient of each predicted value, with micro-batches as verl's engines give them."""
    responses, prompt = (2, 5, 3, 7), 2
    predicted = [drawn(prompt + length) for length in responses]

    def by_verl() -> dict[str, Tensor]:
        from tensordict import TensorDict
        from verl.utils.tensordict_utils import assign_non_tensor
        from verl.workers.utils import losses

        def nested(tensor: Tensor) -> Tensor:
            return torch.nested.as_nested_tensor([tensor], layout=torch.jagged)

        config = types.SimpleNamespace(
            cliprange_value=1e9, loss_agg_mode="token-mean", loss_scale_factor=None
        )
        leaves: list[Any] = [each.clone().requires_grad_() for each in predicted]
        for values, length in zip(leaves, responses, strict=True):
            fields = dict.fromkeys(("values", "returns", "responses"), nested(torch.zeros(length)))
            fields |= {"prompts": nested(torch.zeros(prompt))}
            data = TensorDict(fields | {"response_mask": nested(torch.ones(length))}, [1])
            sizes = {"batch_num_tokens": sum(responses), "global_batch_size": len(responses)}
            assign_non_tensor(data, dp_size=1, **sizes)
            losses.value_loss(config, {"values": nested(values)}, data)[0].backward()
        return {"values": torch.cat([each.grad for each in leaves])}

    def closed_form() -> dict[str, Tensor]:
        """The value of a token is predicted at the one before it."""
        counted = [torch.arange(1, len(each) + 1) % len(each) >= prompt for each in predicted]
        return {"values": torch.cat(predicted) * torch.cat(counted) / sum(responses)}

    return compared(by_verl, closed_form, layout, patches)

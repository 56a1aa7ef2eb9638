"""Whole models that NVIDIA's Megatron-Bridge builds and adapts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any
from unittest import mock

import megatron.bridge
import torch
from torch import Tensor

from ..compare.step import Step
from ..frameworks.megatron.models import unwrapped
from ..harness.accelerator import on_device
from ..harness.batches import Batch, Batches
from ..harness.jobs import run_on_one_rank
from ..harness.layout import Layout
from ..harness.megatron_bridge import RANK, adapting, bridge_job, model_provider
from ..harness.runs import Patches, Run, run_step
from ..harness.trainer import Job, Trainer
from ..harness.weights import parameters_by_global_name
from ..patching.releases import is_older
from .steps import compared, drawn
from .tiny import tiny_config

_CLASSES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
_QUIET: dict[str, Any] = {
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "moe_aux_loss_coeff": 0.0,
}
_IMAGE, _IMAGE_START, _PATCHES = 0, 1, 4  # two ids that no batch holds, and an image's side


def hf_config(model_type: str, **changes: Any) -> Any:
    usual = {"architectures": [_CLASSES[model_type]], "dtype": "float32", "intermediate_size": 48}
    if model_type == "deepseek_v3":
        usual["num_nextn_predict_layers"] = 0
    return tiny_config(model_type, **usual | changes)


def adapted_job(
    model_type: str,
    kind: str = "lora",
    peft: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    batches: Batches | None = None,
    own_trainer: bool = False,
    **overrides: Any,
) -> Job:
    """`peft` goes to the adapter's class, `model` to the Hugging Face config, and `overrides` to
    Megatron's."""
    config = hf_config(model_type, **model or {})
    return bridge_job(
        config,
        adapting(kind, peft or {}),
        batches=batches or Batches(config.vocab_size),
        own_trainer=own_trainer,
        **_QUIET | overrides,
    )


def multi_lora_job(model_type: str, peft: Mapping[str, Any] | None = None, **overrides: Any) -> Job:
    """Two adapters, each with its share of a batch's tokens."""
    config = hf_config(model_type)
    batches = Batches(config.vocab_size)

    def adapt(chunks: list[Any]) -> list[Any]:
        from megatron.bridge.peft import multi_lora, multi_lora_layers

        multi_lora.MultiLoRA(dim=RANK, **peft or {})(chunks)
        for slot in range(2):
            multi_lora_layers.init_adapter_slot(chunks, slot, RANK, alpha=2 * RANK)
        shares = on_device(torch.tensor([10, math.prod(batches.shape) - 10]))
        multi_lora_layers.set_tokens_per_adapter_slot(chunks, shares)
        return chunks

    return bridge_job(config, adapt, batches=batches, **_QUIET | overrides)


def vision_job(batches: Batches | None = None, **overrides: Any) -> Job:
    """Qwen3-VL with an image in the middle of each sequence, and VLM LoRA on its tower too."""
    config = hf_config("qwen3_vl", image_token_id=_IMAGE, vision_start_token_id=_IMAGE_START)
    text, tower = config.text_config, config.vision_config
    text.rope_scaling = text.rope_parameters  # its name before transformers 5
    tower.update({"depth": 2, "deepstack_visual_indexes": [0], "dtype": "float32"})
    tower.update({"patch_size": 2, "num_position_embeddings": _PATCHES**2})
    pixels = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2

    def images(batch: Batch) -> dict[str, Any]:
        tokens = batch.all_input_ids.clone()
        middle, rows = tokens.shape[1] // 2, len(tokens)
        tokens[:, middle - 5], tokens[:, middle - 4 : middle] = _IMAGE_START, _IMAGE
        tokens[0] = tokens[0].roll(2)  # so that it lies on several ranks
        return {
            "input_ids": tokens,
            "position_ids": None,
            "pixel_values": drawn(rows * _PATCHES**2, pixels),
            "image_grid_thw": torch.tensor([[1, _PATCHES, _PATCHES]] * rows),
        }

    data = batches or Batches(text.vocab_size)
    adapt = adapting("vlm_lora", {"freeze_vision_projection": False})  # this model has none
    return bridge_job(config, adapt, batches=data, images=images, **_QUIET | overrides)


def gathered_images(layout: Layout, patches: Patches) -> Run:
    """The first CP rank encodes three tokens, and the others none."""
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import utils

    uses, lengths = drawn(layout.cp, 3, 4), [3, *[0] * (layout.cp - 1)]

    def on_rank() -> dict[str, Tensor]:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group()
        own = on_device(torch.ones(lengths[group.rank()], 4)).requires_grad_()
        counts = [torch.tensor([each]) for each in lengths]
        whole = utils.AllGatherVisionEmbeddings.apply(own, counts, group)
        (grad,) = torch.autograd.grad(whole, own, on_device(uses[group.rank()].clone()))
        returned = grad.contiguous() if len(own) else grad.new_empty(3, 4)
        torch.distributed.broadcast(returned, 0)
        return {"vision_model.features": returned}

    return compared(on_rank, lambda: {"vision_model.features": uses.sum(0)}, layout, patches)


def new_shared_adapter(layout: Layout, patches: Patches) -> Run:
    """The first EP rank draws what one rank does."""

    def first_factors(where: Layout) -> dict[str, Tensor]:
        job = adapted_job("qwen3_moe", peft={"target_modules": ["linear_fc1", "linear_fc2"]})
        named = parameters_by_global_name(job.build(where)).items()
        own = {name: each.detach() for name, each in named if ".linear_in." in name}
        first = {name: each.clone() for name, each in own.items()}
        for each in first.values():
            torch.distributed.broadcast(each, 0)
        return {name: 1 + own[name] - first[name] for name in own}

    return compared(lambda: first_factors(layout), lambda: first_factors(Layout()), layout, patches)


def new_adapter_scale(layout: Layout, patches: Patches) -> Run:
    """Each draw is replaced by its standard deviation, so that a shard can be compared."""

    def scales(where: Layout) -> dict[str, Tensor]:
        def deviation(tensor: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
            return tensor.fill_(std)

        with mock.patch.object(Tensor, "normal_", deviation):
            named = parameters_by_global_name(adapted_job("qwen3").build(where)).items()
        return {name: each.detach().max()[None] for name, each in named if ".linear_in." in name}

    return compared(lambda: scales(layout), lambda: scales(Layout()), layout, patches)


def mtp_before_the_last_stage(layout: Layout, patches: Patches) -> Run:
    """With the process groups that Megatron-Bridge's own trainer makes."""
    config = hf_config("qwen3")
    batches = Batches(config.vocab_size, layout=layout)
    fields: dict[str, Any] = {**_QUIET, "mtp_num_layers": 1}
    reference = run_on_one_rank(bridge_job(config, batches=batches, **fields), {})
    fields["pipeline_model_parallel_layout"] = "Et|tm|L"

    def step() -> Step:
        from megatron.bridge.training import config as settings
        from megatron.bridge.training import initialize
        from megatron.core import tensor_parallel

        groups = dataclasses.replace(
            settings.DistributedInitConfig(), use_gloo_process_groups=False
        )
        provider = model_provider(config, layout, **fields)
        ranks = None
        if not is_older(megatron.bridge.__version__, "0.6"):  # its caller then names the stages
            from megatron.bridge.training import setup

            ranks = setup._resolve_embedding_ranks_fn(provider, None)
        initialize._initialize_distributed(provider, groups, 1, ranks, None)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        job = bridge_job(config, batches=batches, **fields)
        return Trainer(job, layout, reference.weights).step()

    return run_step(step, layout.world_size, reference, patches)


def gpt_step_job() -> Job:
    """Qwen3 with MTP. The reference calls it directly, and the ranks through `gpt_step`."""
    config = hf_config("qwen3")
    batches, fields = Batches(config.vocab_size), {**_QUIET, "mtp_num_layers": 1}
    job = bridge_job(config, batches=batches, **fields)

    def token_losses(model: Any, number: int) -> Tensor:
        from megatron.bridge.training import gpt_step

        if torch.distributed.get_world_size() == 1:
            return job.token_losses(model, number)
        batch, state = batches.on_this_rank(number), mock.MagicMock()
        state.cfg.dataset.skip_getting_attention_mask_from_dataset = True
        state.cfg.model = unwrapped(model).config
        sample = {
            "tokens": batch.input_ids,
            "position_ids": batch.position_ids,
            "labels": batch.labels.clamp(min=0),
            "loss_mask": batch.loss_mask.float(),
            "attention_mask": None,
        }
        losses: Tensor = gpt_step.forward_step(state, iter([sample]), model)[0]
        return losses[batch.loss_mask]

    return dataclasses.replace(job, token_losses=token_losses)

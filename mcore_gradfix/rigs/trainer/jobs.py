"""The rigs that the catalogue names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...compare.step import Step
from ...harness.accelerator import on_device
from ...harness.layout import Layout
from ...harness.runs import Patches, Run, run_patched, run_step
from ...harness.transformers.weights import draw_weights, mark_as_drawn
from ...patching.introspection import installed_version
from ...patching.releases import is_older
from ..steps import step_of
from .models import built, loaded, texts
from .step import TrainerJob, collate, take_step, whole_batch


def on_layout(
    job: TrainerJob,
    layout: Layout,
    patches: Patches,
    expected: Callable[[TrainerJob], Step] = whole_batch,
) -> Run:
    """The reference is unpatched."""
    (reference,) = run_patched(lambda: expected(job), 1, None)
    return run_step(
        lambda: take_step(job, layout, reference.weights), layout.world_size, reference, patches
    )


def job_of(
    model_type: str,
    head: str = "CausalLM",
    labels: str = "answers",
    config: Mapping[str, Any] = {},
    frozen: str | None = None,
    **fields: Any,
) -> TrainerJob:
    def build(layout: Layout) -> Any:
        model = loaded(built(model_type, head, **config), layout)
        for name, parameter in model.named_parameters():
            # A key's bias has a gradient that is all rounding.
            if name.endswith(("key.bias", "k_proj.bias")) or (frozen and frozen in name):
                parameter.requires_grad_(False)
        return model

    return TrainerJob(build, texts(labels), **fields)


def model(layout: Layout, patches: Patches, **job: Any) -> Run:
    return on_layout(job_of(**job), layout, patches)


def balanced(layout: Layout, patches: Patches, **fields: Any) -> Run:
    """The reference adds the mean of the micro-batches' balancing losses."""
    config = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return on_layout(job_of("qwen3_moe", config=config, **fields), layout, patches, with_balancing)


def with_balancing(job: TrainerJob) -> Step:
    def without(layout: Layout) -> Any:
        plain = job.build(layout)
        plain.config.get_text_config().output_router_logits = False
        return plain

    main, moe = whole_batch(dataclasses.replace(job, build=without)), job.build(Layout())
    starts = range(0, len(job.samples), job.micro_batch)
    losses = [moe(**collate(job.samples[n : n + job.micro_batch])).aux_loss for n in starts]
    (
        balancing := moe.config.get_text_config().router_aux_loss_coef * torch.stack(losses).mean()
    ).backward()
    extra = {name: p.grad for name, p in moe.named_parameters() if p.grad is not None}
    total = step_of({name: grad + extra.get(name, 0) for name, grad in main.grads.items()})
    return dataclasses.replace(total, loss=main.loss + balancing.item(), weights=main.weights)


def is_at_least(package: str, release: str) -> bool:
    return not is_older(installed_version(package) or "0", release)


def adapter_for_images(layout: Layout, patches: Patches, with_image: tuple[int, ...]) -> Run:
    """LLaVA with LoRA, sharded as it loads. Only the samples `with_image` reach its tower."""

    def build(where: Layout) -> Any:
        if not all(is_at_least(*each) for each in (("transformers", "5.19"), ("peft", "0.22"))):
            raise NotImplementedError("these releases cannot adapt a model that loads in shards")
        from peft import LoraConfig, get_peft_model

        base = loaded(built("llava", "ImageTextToText"), where, shards_at_load=True)
        adapters = LoraConfig(r=2, target_modules=["v_proj"])
        return draw_weights(get_peft_model(mark_as_drawn(on_device(base)), adapters))

    samples = texts("answers")
    for number in with_image:
        samples[number]["input_ids"][0] = 1
        generator = torch.Generator().manual_seed(number)
        samples[number]["pixel_values"] = torch.randn(3, 4, 4, generator=generator)
    return on_layout(TrainerJob(build, samples), layout, patches)

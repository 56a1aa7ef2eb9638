"""A GPT model whose TP group is not the global one."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.weights import random_weight
from .gpt import LENGTH, RECOMPUTED, VOCABULARY, gpt_config, te_layer
from .steps import compared


def _model(ranks: list[list[int]], layout: Layout, **fields: Any) -> Any:
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.tp = dist.new_subgroups_by_enumeration(ranks)[0]
    layer = te_layer(config := gpt_config(layout, **fields))
    options = {"position_embedding_type": "rope", "pg_collection": groups}
    return on_device(GPTModel(config, layer, VOCABULARY, LENGTH, **options))


def saved_activations(layout: Layout, patches: Patches) -> Run:
    """Each rank has a whole model and a batch of its own. The gradients are those of the first."""

    def gradients(**fields: Any) -> dict[str, Tensor]:
        model = _model([[rank] for rank in range(dist.get_world_size())], Layout(), **fields)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(random_weight(name, parameter))
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), {}
        for step in ("step1", "step2", "step3"):
            optimizer.zero_grad()
            model(*_batch(dist.get_rank()), None).square().mean().backward()
            found[step] = model.decoder.layers[0].mlp.linear_fc2.weight.grad.clone()
            dist.broadcast(found[step], 0)
            optimizer.step()
        return found

    split = {**RECOMPUTED, "distribute_saved_activations": True}
    return compared(lambda: gradients(**split), gradients, layout, patches)


def _batch(number: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(VOCABULARY, (1, LENGTH), generator=torch.manual_seed(number))
    return on_device(tokens), on_device(torch.arange(LENGTH)[None])


def padding_mask(layout: Layout, patches: Patches) -> Run:
    """Four ranks, whose TP groups cross the global ones. The mask is put together again."""
    mask = torch.arange(LENGTH)[None] >= LENGTH - 3

    def split_and_joined() -> dict[str, Tensor]:
        model = _model([[0, 2], [1, 3]], Layout(2, sp=True))
        own = model._preprocess(*_batch(0), padding_mask=on_device(mask))[5].float()
        dist.all_gather(parts := [own.clone(), own.clone()], own, model.pg_collection.tp)
        return {"mask": torch.cat(parts, 1)}

    return compared(split_and_joined, lambda: {"mask": mask.float()}, layout, patches)

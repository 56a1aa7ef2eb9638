"""Jobs whose only gradient is the MTP loss's, under masks that CP ranks share unevenly."""

import torch
from megatron.core import parallel_state
from torch import nn

from mcore_gradfix.check.step import Job

VOCABULARY, LENGTH = 128, 16
NAME = "mtp_loss_tokens"


class OwnValue(nn.Module):
    """An attention kernel that ignores positions, whose faults have their own tests."""

    def forward(self, query, key, value, *args, **kwargs):
        return (value * (query * key).sum(-1, keepdim=True).sigmoid()).flatten(2)


def mask(number):
    """At CP=2, rank 0 has positions 0-3 and 12-15."""
    counted = torch.zeros(2, LENGTH, dtype=torch.bool)
    if number == 0:
        counted[:, 4:10] = True  # rank 0 has no target of its own, but is rolled one
    elif number == 1:
        counted[:, 7:11] = True  # rank 0 has none at any depth
    else:
        counted[0, 2:], counted[1, 9:14] = True, True
    return counted


def this_ranks(tensor):
    group = parallel_state.get_context_parallel_group()
    chunks = tensor.chunk(2 * group.size(), 1)
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], 1)


def mtp_job(build, forward):
    def build_without_cp_attention(layout):
        model = build(layout)
        for module in list(model.modules()):
            if hasattr(module, "core_attention"):
                module.core_attention = OwnValue()
        return model

    def token_losses(model, number):
        generator = torch.Generator().manual_seed(number)
        text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=generator)
        whole = (text[:, :-1], torch.arange(LENGTH).expand(2, -1), text[:, 1:], mask(number))
        tokens, positions, labels, counted = map(this_ranks, whole)
        return 0 * forward(model, tokens, positions, labels, counted)[counted]

    return Job(build_without_cp_attention, token_losses, micro_batches=4)

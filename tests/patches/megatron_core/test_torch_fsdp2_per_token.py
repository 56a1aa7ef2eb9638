import pytest
import torch
from megatron.core.distributed import TorchFullyShardedDataParallel, finalize_model_grads

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks
from tests.support import older_than

from .quadratic import Setup, Square, coefficient, tokens

WORLD = 3


def ratios_to_the_closed_form(per_token, patched):
    def work():
        if patched:
            mcore_gradfix.apply(strict=True)
        setup, rank = Setup(WORLD, per_token=per_token), torch.distributed.get_rank()
        setup.initialize()
        module = setup.module()
        model = TorchFullyShardedDataParallel(module.config, setup.ddp_config(), module, [Square])
        model(torch.tensor(coefficient(rank))).backward()
        finalize_model_grads([model], torch.tensor(tokens(rank)) if per_token else None)
        expected = setup.closed_form("dense", rank)
        return torch.cat([p.grad.to_local() / p.to_local() / expected for p in model.parameters()])

    return torch.cat(run_ranks(work, WORLD)).detach().aminmax()


@pytest.mark.parametrize("per_token", [True, False])
def test_gradients_are_divided_by_the_token_count(per_token):
    if older_than("megatron-core", "0.19"):
        # The wrapper cannot be finalized at all, so nothing is silently wrong.
        with pytest.raises(RankError, match=r"TypeError: .*force_all_reduce"):
            ratios_to_the_closed_form(per_token, patched=True)
        return
    factor = sum(map(tokens, range(WORLD))) / WORLD if per_token else 1
    assert ratios_to_the_closed_form(per_token, False) == pytest.approx((factor, factor), rel=1e-4)
    assert ratios_to_the_closed_form(per_token, True) == pytest.approx((1, 1), rel=1e-4)

import pytest
import torch

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks
from rigs.quadratic import Setup, tokens
from tests.support import older_than

WORLD = 3


def ratios_to_the_closed_form(per_token, patched):
    def work():
        if patched:
            mcore_gradfix.apply(strict=True)
        setup = Setup(WORLD, per_token=per_token)
        setup.initialize()
        return torch.cat([grad / expected for _, grad, expected in setup.step_on_torch_fsdp2()])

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

import pytest

from mcore_gradfix.rigs.quadratic import Setup, tokens

WORLD = 3


# Earlier releases cannot finalize this wrapper at all, so nothing is silently wrong there.
@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2", "mcore-0.20.1", "mcore-0.21.0")
@pytest.mark.parametrize("per_token", [True, False])
def test_gradients_are_divided_by_the_token_count(per_token):
    setup = Setup(WORLD, per_token=per_token, torch_fsdp2=True)
    factor = sum(map(tokens, range(WORLD))) / WORLD if per_token else 1
    assert setup.run().has_ratio("dense", factor)
    assert setup.run({"strict": True}).is_right

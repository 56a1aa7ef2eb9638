import pytest

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.xtuner import balancing_loss, run_aux_loss, z_loss

STRICT = {"strict": True}


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("loss", [balancing_loss, z_loss])
def test_the_local_form_depends_on_the_world_size_until_patched(loss, world, capfd):
    layout = Layout(dp=world)
    assert run_aux_loss(layout, None, loss).wrong["router.weight"].error > 0.1
    assert not run_aux_loss(layout, {}, loss).wrong
    assert capfd.readouterr().err.count("_global_average=False") == 1


@pytest.mark.parametrize(("world", "is_global"), [(2, True), (1, False)])
@pytest.mark.parametrize("loss", [balancing_loss, z_loss])
def test_jobs_that_were_right_are_unchanged(loss, world, is_global):
    before, after = (run_aux_loss(Layout(dp=world), p, loss, is_global) for p in (None, STRICT))
    assert after.is_identical_to(before)

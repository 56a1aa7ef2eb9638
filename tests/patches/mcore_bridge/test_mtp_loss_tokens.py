import pytest

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.bridge import bridge_mtp_job
from tests.patches.runs import patched, unpatched


@pytest.mark.full
@pytest.mark.parametrize("per_token", [True, False])
def test_the_gradient_is_one_ranks_under_cp(per_token):
    job = bridge_mtp_job(per_token)
    assert any(name.startswith("mtp.") for name in unpatched(job, Layout(cp=2)).wrong)
    assert not patched(job, Layout(cp=2)).wrong
    assert not patched(job, Layout(2, sp=True, cp=2)).wrong

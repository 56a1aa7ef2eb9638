import pytest

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.xtuner import run_dense

STRICT = {"strict": True}
KEPT_IN_FP32 = {"norm.weight", "layers.0.self_attn.q_norm.weight"}


@pytest.mark.parametrize(("world", "hsdp"), [(2, None), (4, 2)], ids=["FSDP", "HSDP"])
def test_fp32_parameters_are_not_reduced_until_patched(world, hsdp):
    assert run_dense(Layout(dp=world), None, hsdp=hsdp).wrong.keys() == KEPT_IN_FP32
    assert not run_dense(Layout(dp=world), STRICT, hsdp=hsdp).wrong


def test_without_a_pattern_nothing_changes():
    before, after = (run_dense(Layout(dp=2), patches, fp32_keys=None) for patches in (None, STRICT))
    assert after.is_identical_to(before)
    assert not after.wrong

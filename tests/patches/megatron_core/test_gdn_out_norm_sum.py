from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.gpt import gated_delta_net_job
from tests.patches.runs import patched, unpatched

JOB, NORM = gated_delta_net_job(), "decoder.layers.0.self_attention.out_norm.weight"


def test_under_sp_megatron_sums_the_norm_and_it_is_not_summed_twice():
    layout = Layout(2, sp=True)
    after = patched(JOB, layout)
    assert NORM in after.comparison.grads.keys() - after.wrong.keys()
    assert after.is_identical_to(unpatched(JOB, layout))

"""mcore-bridge's own copy of the MTP loss, which masks by label."""

import functools

import pytest

from mcore_gradfix.check.layout import Layout
from rigs.bridge import build_model
from rigs.mtp import mtp_job
from rigs.tiny import tiny_config
from tests.patches.runs import patched, unpatched


def build(per_token, layout):
    config = tiny_config("qwen3")
    return build_model(config, layout, mtp_num_layers=2, calculate_per_token_loss=per_token)


def forward(model, tokens, positions, labels, counted):
    return model(tokens, positions, None, labels=labels.masked_fill(~counted, -100))


@pytest.mark.parametrize("per_token", [True, False])
def test_the_gradient_is_one_ranks_under_cp(per_token):
    job = mtp_job(functools.partial(build, per_token), forward)
    assert any(name.startswith("mtp.") for name in unpatched(job, Layout(cp=2)).wrong)
    assert not patched(job, Layout(cp=2)).wrong
    assert not patched(job, Layout(2, sp=True, cp=2)).wrong

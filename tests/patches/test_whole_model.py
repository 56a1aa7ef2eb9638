"""All the patches at once, on whole models and with a loss that is averaged over data ranks."""

import pytest

from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.tiny import tiny_config

from .runs import patched, unpatched


@pytest.mark.full
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_qwen4_exp_on_every_axis_averaging_in_the_collective(lora):
    job = language_model_job(tiny_config("qwen4_exp"), lora, calculate_per_token_loss=False)
    layout = Layout(2, sp=True, ep=2, dp=2)
    assert any(".ple." in name for name in unpatched(job, layout).wrong)
    run = patched(job, layout)
    assert (
        "averaged in the data-parallel collective" in run.status["average_in_collective"].changes[0]
    )
    assert not run.wrong

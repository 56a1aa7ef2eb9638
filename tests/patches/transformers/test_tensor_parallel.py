"""The patches for TP, beyond their cases."""

import pytest
from transformers import Trainer

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.trainer.jobs import job_of, on_layout
from tests.patches.failures import stops_with
from tests.patches.rows import is_right


@pytest.mark.full
@pytest.mark.stack("trainer-5.27.1")
@pytest.mark.parametrize("model_type", ["qwen3", "glm4_moe"])
def test_under_fsdp_too(model_type):
    assert is_right(on_layout(job_of(model_type), Layout(2, dp=2), {}))


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["qwen3", "glm4_moe"])
def test_in_the_third_step_under_recomputation_too(model_type):
    arguments = {"gradient_checkpointing": True, "max_steps": 3, "learning_rate": 0.0}
    job = job_of(model_type, arguments=arguments)
    assert is_right(on_layout(job, Layout(2), {}))


def test_ranks_whose_gradients_no_sum_can_mend_are_stopped():
    def with_a_leak(**fields):
        rank = fields["args"].process_index
        norm = fields["model"].model.layers[0].input_layernorm
        norm.register_forward_hook(
            lambda _, __, out: out.register_hook(lambda g: g * rank) and None
        )
        return Trainer(**fields)

    with stops_with("tp_head_weights", "input_layernorm.weight are .* apart"):
        on_layout(job_of("llama", trainer=with_a_leak), Layout(2), {})

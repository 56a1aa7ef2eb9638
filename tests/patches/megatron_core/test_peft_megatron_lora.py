"""PEFT's own LoRA on Megatron's native linears. It is here to be clear of mcore-bridge."""

import functools

import peft  # noqa: F401  (once here, not once in each rank)
import pytest
from megatron.core.models.gpt import gpt_layer_specs

from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync
from mcore_gradfix.harness.jobs import run_on_layout, run_on_one_rank
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_step
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.gpt import MOE, gpt_job, native_mlp, with_peft_lora
from tests.patches.failures import raises_on_a_rank, stops_with
from tests.patches.runs import endings, spot
from tests.support import older_than, run_python

JOB = gpt_job(native_mlp, with_peft_lora)
STRICT = {"strict": True}


@functools.cache
def reference():
    """Patched, since one rank crashes too."""
    return run_on_one_rank(JOB, STRICT)


@pytest.mark.spot
def test_one_rank_crashes_until_patched():
    # Before 0.19, the adapter has no entry in `lora_bias`.
    missing = "default" if older_than("peft", "0.19") else "fan_in_fan_out"
    with raises_on_a_rank(f"KeyError: '{missing}'"):
        run_on_one_rank(JOB)
    assert len(reference().grads) == 8
    assert all(grad.any() for grad in reference().grads.values())


@pytest.mark.parametrize("sp", [spot(True), False])
def test_both_adapters_match_one_rank(sp):
    layout, whole = Layout(2, sp), reference()
    found = run_on_layout(JOB, layout, STRICT, whole)
    assert not (found.wrong or found.comparison.grad_norm.is_off)

    def untagged():
        trainer = Trainer(JOB, layout, whole.weights)
        for parameter in trainer.model.parameters():
            set_sync(parameter, Sync.NONE)
        return trainer.step()

    wrong = {name.replace(".second.", ".") for name in run_step(untagged, 2, whole, STRICT).wrong}
    partial = {"linear_fc1.lora_A.weight", "linear_fc2.lora_B.weight"}
    assert endings(wrong, 3) == (partial if sp else set())


def test_adapters_on_experts_stop_a_job_only_under_tp_or_ep():
    def native_experts(config):
        layer = native_mlp(config)
        layer.submodules.mlp = gpt_layer_specs.get_gpt_layer_local_spec(4).submodules.mlp
        return layer

    job = gpt_job(native_experts, with_peft_lora, **MOE)
    whole = run_on_one_rank(job, {})
    assert not run_on_layout(job, Layout(dp=2), {}, whole).wrong
    with stops_with("peft_megatron_lora", "as if it were dense"):
        run_on_layout(job, Layout(dp=2, ep=2), {}, whole)


@pytest.mark.stack("peft-0.22.0")
@pytest.mark.full
def test_peft_imports_outside_the_cpu_stack_beside_the_empty_transformer_engine():
    assert run_python("import peft; print('imported')").stdout == "imported\n"

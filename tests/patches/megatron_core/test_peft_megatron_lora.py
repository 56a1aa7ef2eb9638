"""PEFT's own LoRA on Megatron's native linears. It is here to be clear of mcore-bridge."""

import pytest

import mcore_gradfix
from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.cpu import RankError, run_ranks
from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from rigs.gpt import gpt_job, native_mlp, with_peft_lora
from tests.patches.runs import endings
from tests.support import older_than

JOB = gpt_job(native_mlp, with_peft_lora)


def step(layout, weights, untag=False):
    mcore_gradfix.apply(strict=True)
    trainer = Trainer(JOB, layout, weights)
    for parameter in trainer.model.parameters() if untag else ():
        set_sync(parameter, Sync.NONE)
    return trainer.step()


def test_unpatched_it_crashes():
    crash = "lora_bias|tuple" if older_than("peft", "0.19") else "KeyError: 'fan_in_fan_out'"
    with pytest.raises(RankError, match=crash):
        run_ranks(lambda: Trainer(JOB, Layout(), None).step(), 1)


@pytest.mark.parametrize("sp", [True, False])
def test_both_adapters_match_one_rank(sp):
    (reference,) = run_ranks(lambda: step(Layout(), None), 1)
    assert len(reference.grads) == 8
    assert all(grad.any() for grad in reference.grads.values())
    found = compare(run_ranks(lambda: step(Layout(2, sp), reference.weights), 2), reference)
    assert not (found.loss.is_off or found.grad_norm.is_off or found.wrong_grads)

    untagged = run_ranks(lambda: step(Layout(2, sp), reference.weights, untag=True), 2)
    wrong = {name.replace(".second.", ".") for name in compare(untagged, reference).wrong_grads}
    partial = {"linear_fc1.lora_A.weight", "linear_fc2.lora_B.weight"}
    assert endings(wrong, 3) == (partial if sp else set())

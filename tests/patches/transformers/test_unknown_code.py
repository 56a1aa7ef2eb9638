"""A Megatron job imports `Trainer` too, and must not hear of code that it never runs."""

import transformers

from mcore_gradfix import apply
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.rewriting import edit
from mcore_gradfix.rigs.trainer.models import built
from tests.patches.failures import raises_on_a_rank


def on_a_fork(then):
    def work():
        twice = {"return loss.detach()": "self.accelerator.backward(loss)\nreturn loss.detach()"}
        edit("transformers.trainer", "Trainer.training_step", twice)
        return then(apply(strict=True))

    return run_patched(work, 1, None)[0]


def test_a_strict_job_that_only_imports_it_goes_on():
    assert on_a_fork(lambda found: found["trainer_loss_weight"].state) == "unsupported"


def test_a_strict_job_that_builds_a_trainer_ends(tmp_path):
    def build(_):
        transformers.Trainer(built("llama", "CausalLM"), transformers.TrainingArguments(tmp_path))

    with raises_on_a_rank("GradfixError: trainer_.*not applied"):
        on_a_fork(build)

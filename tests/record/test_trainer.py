"""transformers' `Trainer` under DeepSpeed and FSDP2, against the same on one process."""

import functools
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

from mcore_gradfix.cpu import accelerate
from mcore_gradfix.diff import diff

from .support import record, wrong

pytestmark = pytest.mark.stack("deepspeed-0.20.4")

BATCH, STEPS = 8, 2
AUTO = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
ZERO_2 = {**dict.fromkeys(AUTO, "auto"), "zero_optimization": {"stage": 2}}
ZERO_3 = {**ZERO_2, "zero_optimization": {"stage": 3}}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def train(factor=1, resumes=False, **arguments):
    from transformers import Qwen3Config, Qwen3ForCausalLM, Trainer, TrainerState, TrainingArguments

    if (ranks := dist.get_world_size()) > 1:
        accelerate.install()  # it shards a model only over accelerators
    else:
        os.environ["LOCAL_RANK"] = "-1"
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=300, **sizes, **heads))
    # The same forward pass, with `factor` on all that comes before the output layer.
    model.model.norm.register_forward_hook(
        lambda _, __, output: output.register_hook(lambda grad: factor * grad) and None
    )
    data = [{"input_ids": text, "labels": text} for text in torch.randint(300, (BATCH * STEPS, 12))]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=BATCH // 2 // ranks,
            max_steps=STEPS,
            optim="sgd" if resumes else "adamw_torch",  # which counts no steps of its own
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **arguments,
        )
        trainer = Trainer(model, settings, train_dataset=data)
        if resumes:
            model.save_pretrained(folder)
            TrainerState(global_step=1, train_batch_size=2).save_to_json(
                f"{folder}/trainer_state.json"
            )
        trainer.train(folder if resumes else None)
    assert ranks == 1 or trainer.is_deepspeed_enabled or trainer.accelerator.is_fsdp2


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    # PEFT would import these, which work here only on the CPU stack.
    sys.modules.update(transformer_engine=None, megatron=None)
    from transformers import Qwen3ForCausalLM, Trainer  # noqa: F401  (once, not in each rank)

    return record(tmp_path_factory.mktemp("one"), train, steps=STEPS)


@pytest.mark.parametrize(
    "arguments",
    [{"deepspeed": ZERO_3}, FSDP2, pytest.param({"deepspeed": ZERO_2}, marks=pytest.mark.full)],
    ids=["ZeRO-3", "FSDP2", "ZeRO-2"],
)
def test_it_matches_and_a_planted_factor_does_not(arguments, one, tmp_path):
    sound, faulty = (
        diff(one, record(tmp_path / str(n), functools.partial(train, n, **arguments), 2, STEPS))
        for n in (1, 2)
    )
    assert (sound.ok, sound.steps, sound.unjudged, sound.warnings) == (True, STEPS, (), ())
    assert wrong(faulty).keys() == {each.tensor for each in sound.tensors} - {"lm_head.weight"}


def test_a_resumed_job_has_the_trainers_own_step_numbers(one, tmp_path):
    a, b = (record(tmp_path / name, functools.partial(train, resumes=True)) for name in "ab")
    assert "gradients agree in step 2," in str(diff(a, b))

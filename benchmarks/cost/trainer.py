"""Steps of Qwen3 in `Trainer`'s own loop under DDP."""

import functools
import tempfile
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, Trainer, TrainingArguments

from mcore_gradfix.check.scripts.running import join_as_launched
from mcore_gradfix.harness.deepspeed.job import TINY_QWEN3

from .sizes import Jobs, Size
from .turns import RANKS, Step


def _build(size: Size) -> Step:
    """An epoch is one step, so a step is another call of the loop over an epoch."""
    join_as_launched({})
    config = Qwen3Config(**{**TINY_QWEN3, **size.widths, "num_hidden_layers": size.layers})
    rows = torch.randint(config.vocab_size, (RANKS * 2, size.tokens))
    settings = TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=2 // size.micro_batches,
        gradient_accumulation_steps=size.micro_batches,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    samples: Any = [{"input_ids": row, "labels": row} for row in rows]
    trainer: Any = Trainer(Qwen3ForCausalLM(config), settings, train_dataset=samples)
    run_epoch, steps = trainer._run_epoch, []
    trainer._run_epoch = lambda **given: steps.append(functools.partial(run_epoch, **given))
    trainer.train()
    return steps[0]


AT_A_REAL_SIZE: Jobs = {"Trainer, DDP": _build}
JOBS = AT_A_REAL_SIZE

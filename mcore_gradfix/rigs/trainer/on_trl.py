"""TRL's trainers, on samples that are already tokens."""

import dataclasses
import functools
import importlib
from typing import Any

import torch
import transformers

from ...harness.layout import Layout
from ...harness.runs import Patches, Run
from ...patching.introspection import module_exists
from .jobs import job_of, on_layout
from .models import VOCABULARY, built
from .step import TrainerJob


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def _trainer(cls: type, train_dataset: Any, **fields: Any) -> Any:
    from datasets import Dataset

    rows = [{key: value.tolist() for key, value in each.items()} for each in train_dataset]
    dataset = Dataset.from_list(rows).with_format("torch")
    return cls(train_dataset=dataset, processing_class=tokenizer(), **fields)


def sft_job(**job: Any) -> TrainerJob:
    from trl import SFTConfig, SFTTrainer

    settings = functools.partial(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    return job_of(trainer=functools.partial(_trainer, SFTTrainer), settings=settings, **job)


def sft(layout: Layout, patches: Patches, **job: Any) -> Run:
    return on_layout(sft_job(**job), layout, patches)


def gkd(layout: Layout, patches: Patches, **fields: Any) -> Run:
    """On the given answers, so that every run has the same."""
    is_experimental = module_exists("trl.experimental.gkd")
    trl = importlib.import_module("trl.experimental.gkd" if is_experimental else "trl")

    def with_teacher(**given: Any) -> Any:
        teacher = built("qwen3", "CausalLM", intermediate_size=40)
        return _trainer(trl.GKDTrainer, teacher_model=teacher, **given)

    settings = functools.partial(trl.GKDConfig, lmbda=0.0)
    job = job_of("llama", trainer=with_teacher, settings=settings, **fields)
    samples = [{**each, "prompts": torch.ones(1, dtype=torch.int64)} for each in job.samples]
    return on_layout(dataclasses.replace(job, samples=samples), layout, patches)

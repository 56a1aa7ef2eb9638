"""TRL's trainers, on samples that are already tokens."""

import dataclasses
import functools
import importlib
from typing import Any

import torch
import transformers

from ...check import CheckError
from ...check.trainers.transformers.comparable import made_up_answers
from ...harness.layout import Layout
from ...harness.runs import Patches, Run
from ...patching import Releases
from ...patching.introspection import installed_version, module_exists
from .jobs import job_of, on_layout
from .models import VOCABULARY, built
from .step import TrainerJob

_ONLINE_DPO = ("trl.experimental.online_dpo", "trl.trainer.online_dpo_trainer")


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


def online_dpo(layout: Layout, patches: Patches) -> Run:
    """With made-up answers, and a reward that tells them apart."""
    name = next(filter(module_exists, _ONLINE_DPO), None)
    if not name or (installed_version("transformers") or "") in Releases("5.2.0", "5.5.3"):
        raise CheckError("these releases have no online DPO, or one that accelerate divides")
    from datasets import Dataset

    trl = importlib.import_module(name)

    def trainer(model: Any, **fields: Any) -> Any:
        type(model).generate = made_up_answers
        prompts = Dataset.from_dict({"prompt": [f"w{n}" for n in range(2, 10)]})
        return trl.OnlineDPOTrainer(
            **fields | {"data_collator": None, "train_dataset": prompts},
            model=model,
            ref_model=built("qwen3", "CausalLM"),
            reward_funcs=lambda completion_ids, **_: [float(sum(each)) for each in completion_ids],
            processing_class=tokenizer(),
        )

    return on_layout(
        job_of("llama", trainer=trainer, settings=trl.OnlineDPOConfig), layout, patches
    )

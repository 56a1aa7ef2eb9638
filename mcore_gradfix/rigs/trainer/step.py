"""Take a job's step on this rank, and read the gradients that the optimizer gets."""

import contextlib
import dataclasses
import io
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from torch import Tensor

from ...compare.step import Step
from ...harness.layout import Layout
from ...harness.transformers.weights import whole_gradients
from ...patching import Releases

Sample = Mapping[str, Tensor]
MICRO_BATCH = 2
_TOLD_OF_TP = Releases("5.16.0", "5.18.0")
"""Their `Trainer` does not learn of TP from the model."""


@dataclasses.dataclass(frozen=True)
class TrainerJob:
    build: Callable[[Layout], Any]
    """The model, with the same weights on every layout."""
    samples: Sequence[Sample]
    """Of the one step."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Of `TrainingArguments`."""
    on_ranks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further ones, which the reference does without."""
    trainer: Callable[..., Any] = transformers.Trainer
    settings: Callable[..., Any] = transformers.TrainingArguments
    micro_batch: int = MICRO_BATCH


def collate(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """An image is one sample's, and other samples may have none."""
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: _joined(key, [each[key] for each in samples if key in each]) for key in keys}


def _joined(key: str, values: list[Tensor]) -> Tensor:
    if len({each.shape for each in values}) == 1:
        return torch.stack(values)
    filler = -100 if key == "labels" else 0
    return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=filler)


def whole_batch(job: TrainerJob) -> Step:
    """On one process, which is no distributed job."""
    os.environ.update(LOCAL_RANK="-1")
    plain = dataclasses.replace(job, micro_batch=len(job.samples), on_ranks={})
    return take_step(plain, Layout(), {})


def take_step(job: TrainerJob, layout: Layout, whole_weights: Mapping[str, Tensor]) -> Step:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = job.build(layout)
    weights = {} if whole_weights else {n: p.detach().clone() for n, p in model.named_parameters()}
    grads: dict[str, Tensor] = {}

    class Reader(transformers.TrainerCallback):  # type: ignore[misc]
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            grads.update(whole_gradients(model, whole_weights or weights))

    arguments = {
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": len(job.samples) // job.micro_batch // layout.dp,
        "max_steps": 1,
        "max_grad_norm": 1e9,  # some releases report the norm only if they may clip
        "optim": "sgd",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "gradient_checkpointing": False,
    } | {**job.arguments, **job.on_ranks}
    if layout.tp > 1 and transformers.__version__ in _TOLD_OF_TP:
        arguments["parallelism_config"] = ParallelismConfig(tp_size=layout.tp)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = job.settings(output_dir=folder, **arguments)
        settings._n_gpu = min(settings.n_gpu, 1)  # or one process would use every device
        trainer = job.trainer(
            model=model,
            args=settings,
            train_dataset=job.samples,
            data_collator=collate,
            callbacks=[Reader()],
        )
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(job.samples)
        loss = trainer.train().training_loss
    norm = float(trainer.state.log_history[0]["grad_norm"])
    return Step(dist.get_rank(), loss, norm, grads, weights)

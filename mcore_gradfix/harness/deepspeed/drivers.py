"""The ways in which people drive the engine. Each takes every step of a job on this rank."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any

from .job import LR, STEPS, Place
from .training import Training


def _loop(training: Training) -> None:
    """As DeepSpeed's manual has it: the engine counts the micro-batches, unless told not to."""
    engine = training.engine(training.job.micro_batches)
    counts = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    for places in training.steps(engine):
        for place in places:
            engine.backward(training.loss(engine, place))
            if counts or place is places[-1]:
                engine.step()


def _direct(training: Training) -> None:
    """`loss.backward()`, which DeepSpeed takes from 0.18.3 on."""
    engine = training.engine(training.job.micro_batches)
    for places in training.steps(engine):
        for place in places:
            engine.scale(training.loss(engine, place)).backward()
            engine.step()


def _twice(training: Training) -> None:
    """Two backward passes in each micro-batch, after both forward passes."""
    engine = training.engine(training.job.micro_batches)
    for places in training.steps(engine):
        for place in places:
            for half in [training.loss(engine, place) / 2 for _ in range(2)]:
                engine.backward(half)
            engine.step()


def _several(training: Training) -> None:
    """The config says that nothing is accumulated, and the job calls `step` when it sees fit."""
    engine = training.engine(1)
    for places in training.steps(engine):
        for place in places:
            engine.backward(training.loss(engine, place) / len(places))
        engine.step()


def _boundaries(training: Training) -> None:
    """As `_several`, but the job tells the engine which micro-batch is the last."""
    engine = training.engine(1)
    for places in training.steps(engine):
        for place in places:
            engine.set_gradient_accumulation_boundary(place is places[-1])
            engine.backward(training.loss(engine, place) / len(places))
        engine.step()


def _prescaled(training: Training) -> None:
    """The job divides its loss itself, and says so, as `Trainer` does."""
    engine = training.engine(training.job.micro_batches)
    for places in training.steps(engine):
        for place in places:
            engine.backward(training.loss(engine, place) / len(places), scale_wrt_gas=False)
            engine.step()


def _no_sync(training: Training) -> None:
    engine = training.engine(training.job.micro_batches)
    for places in training.steps(engine):
        for place in places:
            engine.set_gradient_accumulation_boundary(place is places[-1])
            with contextlib.nullcontext() if place is places[-1] else engine.no_sync():
                engine.backward(training.loss(engine, place))
        engine.step()


def _pipeline(training: Training) -> None:
    engine = training.engine(training.job.micro_batches)
    for places in training.steps(engine):
        loss = engine.train_batch(map(training.subject.pipeline_batch, places))
        training.losses += [loss.item()] * len(places)


def _accelerate(training: Training) -> None:
    from accelerate import Accelerator, DeepSpeedPlugin

    config = training.config(training.job.micro_batches)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config, zero3_init_flag=False))
    training.split_over_tp()
    engine, optimizer = accelerator.prepare(training.model, training.optimizer())
    for places in training.steps(engine):
        for place in places:
            with accelerator.accumulate(engine):
                accelerator.backward(training.loss(engine, place))
                optimizer.step()
                optimizer.zero_grad()


def _trainer(training: Training) -> None:
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainerCallback, TrainingArguments

    job = training.job
    places: Any = [vars(place) for step in range(STEPS) for place in training.places(step)]

    class OnPlaces(Trainer):  # type: ignore[misc]
        def get_train_dataloader(self) -> Any:
            return DataLoader(places, batch_size=None)

        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
            return training.loss(model, Place(**inputs))

    class NoteWeights(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            training.note_weights(trainer.model_wrapped)

        on_train_begin = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            deepspeed=training.config(job.micro_batches),
            per_device_train_batch_size=1,
            gradient_accumulation_steps=job.micro_batches,
            max_grad_norm=training.threshold,
            max_steps=STEPS,
            learning_rate=LR,
            lr_scheduler_type="constant",
            bf16=job.dtype == "bfloat16",
            fp16=job.dtype == "float16",
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = training.optimizer_class, {"lr": LR}
        trainer = OnPlaces(
            training.model, arguments, callbacks=[NoteWeights], optimizer_cls_and_kwargs=optimizer
        )
        trainer.model_accepts_loss_kwargs = False  # so it divides by the micro-batches itself
        trainer.train()


DRIVERS: dict[str, Callable[[Training], None]] = {
    "loop": _loop,
    "trainer": _trainer,
    "accelerate": _accelerate,
    "prescaled": _prescaled,
    "boundaries": _boundaries,
    "several": _several,
    "twice": _twice,
    "no_sync": _no_sync,
    "direct": _direct,
    "pipeline": _pipeline,
}

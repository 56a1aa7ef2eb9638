"""Take the judged steps in place of a trainer's whole run, and end the script."""

import math
import types
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....compare.errors import CannotJudge
from ....compare.rounding import nudged
from ....compare.step import Step
from ....frameworks.pytorch import without_wrappers
from ....frameworks.transformers.items import IGNORED, labels_in
from ....frameworks.transformers.trainer import data_ranks, pretrained_model
from ....harness.transformers.weights import draw_weights, set_weights, whole_gradients
from ...scripts.running import NO_TRAINER, Finished
from .comparable import balance_each_sample, vary_rewards
from .job import Survey, Task
from .samples import keep_one_step
from .updates import follow

_NEEDS_A_WHOLE_RUN = ("transformers.integrations", "swanlab", "wandb", "trackio", "mlflow")


def take_over(survey: Survey, task: Task) -> None:
    init, train = transformers.Trainer.__init__, transformers.Trainer.train

    def init_trainer(trainer: Any, *args: Any, **kwargs: Any) -> None:
        init(trainer, *args, **kwargs)
        size, count = task.split(survey, data_ranks(trainer))
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = size
        trainer.args.gradient_accumulation_steps = count

    def train_one_step(trainer: Any, *_: Any, **__: Any) -> NoReturn:
        transformers.Trainer.train = train
        _prepare(trainer, survey, task)
        checkpoint = None
        if task.leg:
            checkpoint = follow(trainer, task.leg, task.weights, survey)
        else:
            _hold_the_weights(trainer)
            _Steps(trainer, task, survey)
        _drop_empty_groups(trainer)
        train(trainer, checkpoint)
        raise CannotJudge("the trainer ended without taking a step")

    vars(init_trainer)["__wrapped__"] = init
    transformers.Trainer.__init__, transformers.Trainer.train = init_trainer, train_one_step

    register_optimizer_step_pre_hook(lambda *_: _refuse_unless(bool(survey.trainer)))


def _refuse_unless(is_in_a_trainer: bool) -> None:
    if not is_in_a_trainer:
        raise CannotJudge(NO_TRAINER.format("trains in a loop of its own"))


def _prepare(trainer: Any, survey: Survey, task: Task) -> None:
    survey.trainer = type(trainer).__name__
    if trainer.model_init is not None:  # `__init__` has built one
        trainer.model_init = None
    model = pretrained_model(trainer)
    survey.has_adapters = hasattr(trainer.model, "peft_config")
    survey.model = survey.model or type(model).__name__
    keep_one_step(trainer, survey, task)
    vary_rewards(trainer)
    if isinstance(model, transformers.PreTrainedModel):
        balance_each_sample(model, survey)
    handler = trainer.callback_handler
    handler.callbacks = [each for each in handler.callbacks if not _needs_a_whole_run(each)]


def _drop_empty_groups(trainer: Any) -> None:
    """DeepSpeed drops them, and torch's scheduler then fails."""
    create = trainer.create_optimizer

    def create_without(*args: Any, **kwargs: Any) -> Any:
        found = create(*args, **kwargs)
        groups = getattr(trainer.optimizer, "param_groups", [])  # none if DeepSpeed is to build it
        groups[:] = [each for each in groups if each["params"]]
        return found

    trainer.create_optimizer = create_without


def _hold_the_weights(trainer: Any) -> None:
    """Where the gradients are judged, the optimizer only has to leave them as they are."""
    trainer.optimizer = trainer.lr_scheduler = trainer.optimizer_cls_and_kwargs = None
    for name in ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"):
        setattr(trainer, name, types.MethodType(getattr(transformers.Trainer, name), trainer))


def _needs_a_whole_run(callback: Any) -> bool:
    if isinstance(callback, transformers.EarlyStoppingCallback):
        return True
    return any(each.__module__.startswith(_NEEDS_A_WHOLE_RUN) for each in type(callback).__mro__)


class _Steps:
    """Reads each step, and ends the run after the last."""

    def __init__(self, trainer: Any, task: Task, survey: Survey) -> None:
        self._trainer, self._task, self._model = trainer, task, trainer.model.float()
        self._layout = task.layout if task.weights else survey.layout
        self._weights = task.weights
        if not self._weights:
            named = draw_weights(self._model).named_parameters()
            self._weights = {
                without_wrappers(name): p.detach().to("cpu", copy=True) for name, p in named
            }
        set_weights(self._model, self._weights)
        self._steps: list[Step] = []
        self._grads: dict[str, Tensor] = {}
        self._loss = torch.zeros((), device=trainer.args.device)
        self._count = survey.samples // trainer.args.per_device_train_batch_size
        self._epochs = 2 if task.is_on_one_process else 1
        self._count = self._count if task.is_on_one_process else 1
        trainer.args.max_steps = self._count * self._epochs
        training_step = trainer.training_step

        def add_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self._watch_the_optimizer()
            labels = labels_in(inputs, "labels")
            survey.targets.append(1 if labels is None else int((labels != IGNORED).sum()))
            loss = training_step(model, inputs, *args, **kwargs)
            self._loss += loss.detach()
            return loss

        trainer.training_step, trainer._maybe_log_save_evaluate = add_loss, self._after_a_step
        self._is_watching = False

    def _watch_the_optimizer(self) -> None:
        trainer = self._trainer
        if self._is_watching:
            return
        self._is_watching = True
        owner, name = trainer.optimizer, "step"
        if trainer.is_deepspeed_enabled:
            owner, name = trainer.model_wrapped, "_take_model_step"
        update = getattr(owner, name)

        def read_first(*args: Any, **kwargs: Any) -> Any:
            engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
            self._grads = whole_gradients(self._model, self._weights, engine)
            return update(*args, **kwargs)

        setattr(owner, name, read_first)

    def _after_a_step(self, _: Any, norm: Any, *__: Any, **___: Any) -> None:
        if not self._grads:
            return  # it is called at the end of an epoch too
        loss, self._loss = self._loss, torch.zeros_like(self._loss)
        if not self._task.is_on_one_process:
            dist.all_reduce(loss.div_(dist.get_world_size()))
        if not self._trainer.args.max_grad_norm or norm is None:  # then nothing depends on it
            norm = math.hypot(*(float(each.double().norm()) for each in self._grads.values()))
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        weights = {} if self._task.weights else self._weights
        self._steps.append(Step(dist.get_rank(), float(loss), float(norm), self._grads, weights))
        self._grads = {}
        if len(self._steps) == self._count * self._epochs:
            raise Finished(self._steps)
        if len(self._steps) == self._count:
            self._weights = nudged(self._weights, max(2, self._layout.world_size), self._task.dtype)
            set_weights(self._model, self._weights)

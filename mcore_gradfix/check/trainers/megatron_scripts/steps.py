"""Take the judged steps in the trainer's own loop, from given weights and samples, and end it."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch.distributed as dist
from megatron.core.rerun_state_machine import RerunDataIterator
from torch import Tensor

from ....compare.rounding import nudged
from ....compare.step import Step
from ....frameworks.megatron.models import unwrapped
from ....harness import wrapped
from ....harness.layout import places
from ....harness.limits import dirty_memory
from ....harness.weights import random_weights, stacked_sections
from ...scripts.running import Finished
from ..megatron.updates import follow
from . import samples
from .job import Assignment, Findings
from .own_layers import own_layers

_Turn = tuple[Mapping[str, Tensor] | None, Sequence[Any]]
"""A step's micro-batches, and its weights if they are new."""


def take_over(loop: ModuleType, task: Assignment, survey: Findings, flag: str) -> None:
    """`loop` has the `train_step` that the trainer calls in each step. `flag` is `follow`'s."""
    train_step = loop.train_step
    steps = _Updates(task, survey, flag) if task.leg else _TakenSteps(task, survey)
    signature, building = inspect.signature(train_step), contextlib.ExitStack()
    if task.device == "cpu":  # a GPU's libraries would refuse to be deterministic
        building.enter_context(dirty_memory())

    @functools.wraps(train_step)
    def judged_step(*args: Any, **kwargs: Any) -> Any:
        building.close()
        call = signature.bind(*args, **kwargs)
        steps.prepare(call.arguments)
        result = train_step(*call.args, **call.kwargs)
        steps.finish()
        return result

    vars(loop)["train_step"] = judged_step


def _feed(given: dict[str, Any], batches: Sequence[Any]) -> None:
    data = [RerunDataIterator(iter(copy.deepcopy(batches))) for _ in given["model"]]
    given["data_iterator"] = data if isinstance(given["data_iterator"], list) else data[0]


class _Updates:
    def __init__(self, task: Assignment, survey: Findings, flag: str) -> None:
        self._task, self._survey, self._flag, self._has_begun = task, survey, flag, False

    def prepare(self, given: dict[str, Any]) -> None:
        model, optimizer, leg = given["model"], given["optimizer"], self._task.leg
        if leg and not self._has_begun:
            self._has_begun = True
            start = (
                leg.reference.start if leg.reference else random_weights([*map(unwrapped, model)])
            )
            if not leg.resumes:
                wrapped.set_weights(model, optimizer, start)
            elif self._survey.has_adapters:  # the rest is in the checkpoint that it started from
                wrapped.set_frozen_weights(model, start)
            trajectory = follow(leg, model, optimizer, start, self._flag)
            trajectory.keeps_state = self._survey.keeps_state
            trajectory.has_checkpoints = self._survey.has_checkpoints
        _feed(given, self._task.micro_batches)

    def finish(self) -> None:
        """The optimizer's hook ends the run."""


class _TakenSteps:
    def __init__(self, task: Assignment, survey: Findings) -> None:
        self._task, self._survey = task, survey
        self._turns: list[_Turn] = []
        self._taken: list[tuple[Step, int]] = []
        self._losses: list[tuple[float, int | None]] = []
        self._weights, self._weighs_by_tokens = task.weights, False

    def prepare(self, given: dict[str, Any]) -> None:
        """Changes the arguments of `train_step`."""
        model, optimizer = given["model"], given["optimizer"]
        if not self._turns:
            self._start(model, optimizer, given["data_iterator"])
        weights, batches = self._turns[len(self._taken)]
        if weights is not None:
            wrapped.set_weights(model, optimizer, weights)
        _feed(given, batches)
        given["forward_step_func"] = self._noting_the_loss(given["forward_step_func"])

    def finish(self) -> None:
        if len(self._taken) < len(self._turns):
            return
        if not self._task.is_the_reference:
            raise Finished([self._taken[-1][0]])
        half = len(self._taken) // 2
        raise Finished([self._as_one(self._taken[:half]), self._as_one(self._taken[half:])])

    def _start(self, model: Any, optimizer: Any, data: Any) -> None:
        chunks, survey = [*map(unwrapped, model)], self._survey
        self._weighs_by_tokens = chunks[0].config.calculate_per_token_loss
        if self._task.is_the_reference:
            survey.model_class, survey.own_layers = (
                type(chunks[0]).__name__,
                own_layers(chunks),
            )
            self._weights = random_weights(chunks)
            self._turns = [*self._turns_of_the_reference(data)]
        else:  # Megatron overlaps its collectives only from the second step on
            own = self._task.micro_batches[
                places(survey.layout)[dist.get_rank()]["DP"] :: survey.layout.dp
            ]
            self._turns = [(self._weights, own), (None, own)]
        update, sections = optimizer.step, stacked_sections(chunks)

        def read_and_update(*args: Any, **kwargs: Any) -> Any:
            grads = wrapped.gradients(model, survey.layout)  # before they are clipped
            result = update(*args, **kwargs)
            loss, tokens = self._loss()
            step = Step(dist.get_rank(), loss, float(result[1] or 0), grads, sections=sections)
            self._taken.append((step, tokens))
            return result

        optimizer.step = read_and_update

    def _turns_of_the_reference(self, data: Any) -> Iterator[_Turn]:
        """It accumulates nothing, unless the loss is defined on several micro-batches."""
        layout = self._survey.layout
        batches = samples.micro_batches(data, self._survey, self._weighs_by_tokens)
        steps = [batches] if self._survey.merges_dp else [[each] for each in batches]
        for weights in (
            self._weights,
            nudged(self._weights, max(2, layout.world_size // layout.pp)),
        ):
            yield from ((None if number else weights, each) for number, each in enumerate(steps))

    def _noting_the_loss(self, forward_step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward_step)
        def step(*args: Any, **kwargs: Any) -> Any:
            output, loss_func = forward_step(*args, **kwargs)

            def noted(*args: Any, **kwargs: Any) -> Any:
                loss, *rest = result = loss_func(*args, **kwargs)
                self._losses.append((loss.item(), int(rest[0]) if len(rest) == 2 else None))
                return result

            return output, loss_func and noted

        return step

    def _loss(self) -> tuple[float, int]:
        """Of the step, and its count of tokens. Each CP rank has a part of a micro-batch."""
        layout = self._survey.layout
        own, self._losses = self._losses, []
        dist.all_gather_object(of_each_rank := [own] * dist.get_world_size(), own)
        cp, tp = (1, 1) if self._task.is_the_reference else (layout.cp, layout.tp)
        last = [each for each in of_each_rank[::tp] if each]
        batches = [
            parts for n in range(0, len(last), cp) for parts in zip(*last[n : n + cp], strict=True)
        ]
        sums = [(sum(loss for loss, _ in each), sum(n or 0 for _, n in each)) for each in batches]
        tokens = sum(count for _, count in sums)
        if self._weighs_by_tokens:
            return sum(loss for loss, _ in sums) / max(tokens, 1), tokens
        loss = sum(loss / max(count, 1) for loss, count in sums) / len(sums)
        # A loss without a count may be each CP rank's share, or the whole on each.
        choices = (loss,) if tokens else (loss, loss / cp)
        return min(choices, key=lambda each: abs(each - self._task.loss)), tokens

    def _as_one(self, taken: Sequence[tuple[Step, int]]) -> Step:
        """The step that accumulates these, by Megatron's definition."""
        if self._weighs_by_tokens:
            total = max(sum(tokens for _, tokens in taken), 1)
            shares = [(step, max(tokens, 1) / total) for step, tokens in taken]
        else:
            shares = [(step, 1 / len(taken)) for step, _ in taken]
        first = taken[0][0]
        grads: dict[str, Any] = {
            name: sum(share * step.grads[name].float() for step, share in shares)
            for name in first.grads
        }
        norm = math.hypot(*(float(each.double().norm()) for each in grads.values()))
        loss = sum(share * step.loss for step, share in shares)
        return Step(0, loss, norm, grads, self._weights, first.sections)

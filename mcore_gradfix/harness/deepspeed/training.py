"""One rank's part in a job: what a driver trains with, and the steps that were really applied.

Under plain SGD, the change in a weight is the gradient that the update used, whatever ZeRO stage
or wrapper it came through.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.ops.adam import FusedAdam
from torch import Tensor

from ...frameworks.deepspeed import fragments
from ..accelerator import on_device
from .job import LR, STEPS, EngineJob, Place
from .reference import Tensors, subject_of


class _FusedSgd(FusedAdam):  # type: ignore[misc]
    """DeepSpeed chooses a wrapper by the optimizer's class. Only the kernel is replaced."""

    def __init__(self, params: Iterable[Any], lr: float) -> None:
        torch.optim.Optimizer.__init__(self, params, {"lr": lr})

    zero_grad = torch.optim.Optimizer.zero_grad

    def step(self) -> None:
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.data.sub_(parameter.grad, alpha=group["lr"])


class Training:
    def __init__(self, job: EngineJob, threshold: float, subject: Any = None) -> None:
        deepspeed.init_distributed(dist.get_backend())
        self.job, self.subject = job, subject or subject_of(job)
        self.replica = dist.get_rank() // job.layout.tp % job.layout.dp
        self.model = on_device(self.subject.build(self.replica))
        self.optimizer_class: Any = _FusedSgd if job.fused else torch.optim.SGD
        self.threshold = threshold
        self.losses: list[float] = []
        self.weights: list[Tensors] = []

    def config(self, accumulation: int) -> dict[str, Any]:
        return {
            **copy.deepcopy({**self.job.config}),
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": self.threshold,
            "steps_per_print": STEPS + 1,  # without one, the pipeline engine of 0.16.0 crashes
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def split_over_tp(self) -> None:
        if (tp := self.job.layout.tp) > 1:
            self.model = deepspeed.tp_model_init(self.model, tp, getattr(torch, self.job.dtype))

    def optimizer(self) -> Any:
        trained = [each for each in self.model.parameters() if each.requires_grad]
        groups = split_params_into_different_moe_groups_for_optimizer(
            {"params": trained, "name": "all"}
        )
        return self.optimizer_class(groups if self.job.layout.ep > 1 else trained, lr=LR)

    def engine(self, accumulation: int) -> Any:
        self.split_over_tp()
        config = self.config(accumulation)
        return deepspeed.initialize(model=self.model, optimizer=self.optimizer(), config=config)[0]

    def places(self, step: int) -> list[Place]:
        return [Place(step, number, self.replica) for number in range(self.job.window(step))]

    def steps(self, engine: Any) -> Iterator[list[Place]]:
        """The caller trains on each list, and updates the weights once."""
        self.note_weights(engine)
        for step in range(STEPS):
            yield self.places(step)
            self.note_weights(engine)

    def loss(self, engine: Any, place: Place) -> Tensor:
        loss: Tensor = self.subject.loss(engine, self.model, place)
        self.losses.append(loss.item())
        return loss

    def note_weights(self, engine: Any) -> None:
        masters = _masters_on_this_rank(engine.optimizer)
        found = {}
        for name, parameter in engine.module.named_parameters():
            if parameter.requires_grad:
                if (whole := masters.get(parameter)) is None:
                    whole = deepspeed.utils.safe_get_full_fp32_param(parameter)
                weights = (parameter if whole is None else whole).detach()
                found[self.subject.name_in_whole(name, self.replica)] = (
                    weights.cpu().double().clone()
                )
        self.weights.append(found)

    def applied(self) -> list[Tensors]:
        return [
            {name: (weights - after[name]) / LR for name, weights in before.items()}
            for before, after in zip(self.weights[:-1], self.weights[1:], strict=True)
        ]


def _masters_on_this_rank(optimizer: Any) -> dict[Tensor, Tensor]:
    """DeepSpeed's getter does not know its fp16 wrappers, and may misplace ZeRO's partitions."""
    own, unflatten = vars(optimizer), torch._utils._unflatten_dense_tensors
    groups = own.get("fp16_groups", own.get("bit16_groups"))
    pairs: Iterable[tuple[Any, Any]] = ()
    if "fp32_groups" in own:
        pairs = zip(groups, own["fp32_groups"], strict=True)
    elif "fp32_groups_flat" in own:
        pairs = zip(groups, map(unflatten, own["fp32_groups_flat"], groups), strict=True)
    elif "single_partition_of_fp32_groups" in own:
        return {p: w for group in range(len(groups)) for p, w in _gathered(optimizer, group)}
    return {low: master for pair in pairs for low, master in zip(*pair, strict=True)}


def _gathered(optimizer: Any, group: int) -> Iterator[tuple[Tensor, Tensor]]:
    partition = optimizer.single_partition_of_fp32_groups[group].detach()
    wholes = {
        each: each.new_zeros(each.numel(), dtype=partition.dtype)
        for each in optimizer.bit16_groups[group]
    }
    for parameter, start, at in fragments(optimizer, group):
        wholes[parameter][start : start + len(at)] = partition[at.start : at.stop]
    for parameter, whole in wholes.items():
        dist.all_reduce(whole, group=optimizer.real_dp_process_group[group])
        yield parameter, whole.view_as(parameter)

"""A model that is linear in its weights, on small whole numbers, so that no dtype rounds its step.

A job's `traits` say what else it does:

- "logits": it returns them beside the loss, as transformers' models do.
- "penalty": a term of the loss does not come from the engine's output.
- "bypass": the job calls the model, not the engine, so no term does.
- "sometimes": some weights take part in one micro-batch of each step, as a vision tower may.
- "unused": the same, and another weight takes part in the first step only.
- "uneven": one takes part on the first replica only.
- "either": the first replica uses one weight, and the others another of the same size.

With EP, each rank's tokens go to its own expert. With PP, each stage has one weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..accelerator import on_device
from .job import EngineJob, Place

_WIDTH = 37  # which no number of ranks divides, so that partitions are padded and cut weights
_UNIT = 2.0**-6
OPTIONAL = ("image", "audio", "tool")
_WHEN: dict[str, Callable[[Place, int], bool]] = {
    "early": lambda place, _: place.micro_batch == 0,
    "late": lambda place, last: place.micro_batch == last,
    "once": lambda place, _: place.step == 0,
    "uneven": lambda place, _: place.replica == 0,
    "either": lambda place, _: place.replica == 0,
    "other": lambda place, _: place.replica != 0,
}


def _inputs(place: Place, name: str) -> Tensor:
    generator = torch.Generator().manual_seed(place.seed * 1000 + sum(name.encode()))
    return on_device(torch.randint(-3, 4, (_WIDTH,), generator=generator) * _UNIT)


class _Term(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(_WIDTH))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.weight.float() * inputs


class _Model(nn.Module):
    def __init__(self, job: EngineJob, is_whole: bool) -> None:
        super().__init__()
        self._job = job
        sometimes = ["early", "late"] * bool(job.traits & {"sometimes", "unused"})
        sometimes += ["once"] * ("unused" in job.traits)
        sometimes += ["either", "other"] * ("either" in job.traits)
        sometimes += OPTIONAL if job.takes_part else ()
        self._names = ["first", *sometimes, *job.traits & {"uneven"}, "last"]
        for name in self._names:
            self.add_module(name, _Term())
        self.moe: Any = None
        if (ep := job.layout.ep) > 1 and is_whole:
            self.experts = nn.ModuleList(_Term() for _ in range(ep))
        elif ep > 1:
            from deepspeed.moe.layer import MoE

            self.moe = MoE(1, _Term(), num_experts=ep, ep_size=ep)
            self.moe.deepspeed_moe.gate.requires_grad_(False)

    def forward(self, place: Place) -> Tensor | dict[str, Tensor]:
        last, ep = self._job.micro_batches - 1, self._job.layout.ep
        used = [name for name in self._names if name not in _WHEN or _WHEN[name](place, last)]
        if takes_part := self._job.takes_part:
            used = [name for name in used if name not in OPTIONAL or takes_part(name, place)]
        terms = [self.get_submodule(name)(_inputs(place, name)) for name in used]
        if self.moe is not None:
            terms += [self.moe.deepspeed_moe.experts.deepspeed_experts[0](_inputs(place, "expert"))]
        elif ep > 1:
            terms += [self.experts[place.replica % ep](_inputs(place, "expert"))]
        logits = torch.stack(terms)
        loss = 1 + logits.sum()
        return {"loss": loss, "logits": logits} if "logits" in self._job.traits else loss


class _Stage(_Term):
    """Its input is a row for the sum so far, and a row for each stage."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self._number = number

    def forward(self, inputs: Tensor) -> Tensor:
        total = inputs[0] + self.weight * inputs[1 + self._number].detach()
        return torch.cat([total[None], inputs[1:]])


class Linear:
    def __init__(self, job: EngineJob) -> None:
        self._job = job

    def build(self, replica: int | None) -> nn.Module:
        """This data-parallel rank's model, in fp32. `None` is the whole, without DeepSpeed."""
        if (pp := self._job.layout.pp) == 1:
            return _Model(self._job, replica is None)
        stages = [_Stage(number) for number in range(pp)]
        if replica is None:
            return nn.Sequential(*stages)
        from deepspeed.pipe import PipelineModule

        built: nn.Module = PipelineModule(
            stages, num_stages=pp, loss_fn=_pipeline_loss, partition_method="uniform"
        )
        return built

    def loss(self, call: Callable[..., Any], model: Any, place: Place) -> Tensor:
        """`call` is the engine, or the model again."""
        if self._job.layout.pp > 1:
            rows, weight = self.pipeline_batch(place)
            return _pipeline_loss(call(rows), weight)
        output = (model if "bypass" in self._job.traits else call)(place)
        loss: Tensor = output["loss"] if isinstance(output, dict) else output
        if "penalty" in self._job.traits:
            loss = loss + model.last(_inputs(place, "penalty")).sum()
        has_target = not self._job.takes_part or self._job.takes_part("target", place)
        return loss * place.weight * has_target

    def pipeline_batch(self, place: Place) -> tuple[Tensor, Tensor]:
        rows = [_inputs(place, str(stage)) for stage in range(self._job.layout.pp)]
        inputs = torch.stack([torch.zeros_like(rows[0]), *rows])
        return inputs.to(getattr(torch, self._job.dtype)), torch.tensor(float(place.weight))

    def name_in_whole(self, name: str, replica: int) -> str:
        return f"experts.{replica % self._job.layout.ep}.weight" if "experts" in name else name


def _pipeline_loss(outputs: Tensor, weight: Tensor) -> Tensor:
    return (1 + outputs[0].float().sum()) * weight

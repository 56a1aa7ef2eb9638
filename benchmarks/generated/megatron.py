"""A job of mcore-bridge's models, drawn from a seed."""

import dataclasses
import functools
import random
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from torch import Tensor

from mcore_gradfix import GuardReport, guard_report
from mcore_gradfix.compare.comparison import compare, drifted
from mcore_gradfix.compare.step import Step
from mcore_gradfix.harness.batches import IGNORED
from mcore_gradfix.harness.jobs import present_weights
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import Patches, run_patched
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.rigs.models import MODELS, Model
from mcore_gradfix.rigs.steps import drawn
from mcore_gradfix.rigs.tiny import tiny_config

from .batches import IMAGE, IMAGE_TOKENS, collated, drawn_samples
from .verdict import IDLE_SECONDS, STEPS, Finished

_MODELS = MODELS | {
    "images": Model("qwen3_vl", {"image_token_id": IMAGE}, {"language_model_only": False})
}
_WEIGHTS = {"MoE": 4, "MLA": 2, "MTP": 2, "images": 2}  # where our patches add the most
_ANY_DEPTH = ("dense", "tied", "MTP", "MoE")
_NO_CP = ("gated delta net", "shared expert", "PLE", "images")  # on the oldest stack
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
# Under a large epsilon, Adam does not blow rounding up, so the later steps can be compared too.
_ADAM = {"lr": 0.1, "eps": 1.0}


@dataclass(frozen=True)
class MegatronJob:
    seed: int
    model: str
    lora: bool
    layout: Layout
    is_packed: bool
    ddp: tuple[str, ...]
    """Flags of the harness's job."""
    config: tuple[tuple[str, Any], ...]
    windows: tuple[int, ...]
    """The micro-batches of each step, over all replicas."""

    def __str__(self) -> str:
        kinds = "LoRA" if self.lora else "full", "packed" if self.is_packed else "padded"
        settings = (*self.ddp, *(f"{name}={value}" for name, value in self.config))
        return ", ".join(map(str, (self.model, self.layout, *kinds, *settings, self.windows)))

    def run(self, patches: Patches) -> Finished:
        expected = self._on_one_rank
        weights = expected[0].weights
        ranks = run_patched(
            lambda: self.train(self.layout, weights),
            self.layout.world_size,
            patches,
            idle=IDLE_SECONDS,
        )
        steps, ends, reports = zip(*ranks, strict=True)
        off = dict.fromkeys((f"replicas of {name}" for name in drifted(ends, weights)), 1.0)
        for number, (one, *others) in enumerate(zip(expected, *steps, strict=True), 1):
            found = compare(others, one)
            grads = {n: d for n, d in found.wrong_grads.items() if not _is_zero(n, one, *others)}
            every = {**grads, "loss": found.loss, "norm": found.grad_norm}
            off |= {f"{name} in step {number}": d.error for name, d in every.items() if d.is_off}
        return Finished(off, reports[0])

    @functools.cached_property
    def _on_one_rank(self) -> list[Step]:
        """Patched, since some losses are wrong on one rank too."""
        plain = dataclasses.replace(self, ddp=())
        # That loss is of the micro-batches that replicas run together, which one rank cannot.
        dp = self.layout.dp if "global_aux_loss" in dict(self.config).values() else 1
        return run_patched(lambda: plain.train(Layout(dp=dp), None), dp, {})[0][0]

    def train(self, layout: Layout, weights: Any) -> tuple[list[Step], Any, GuardReport]:
        trainer, steps = Trainer(self._job(), layout, weights), []
        for group in trainer.optimizer.param_groups:
            group.update(_ADAM)
        for step, window in enumerate(self.windows):
            losses = functools.partial(self._token_losses, step)
            trainer.job = dataclasses.replace(
                trainer.job, token_losses=losses, micro_batches=window
            )
            steps.append(trainer.step())
        return steps, present_weights(trainer), guard_report()

    def _job(self) -> Job:
        model = _MODELS[self.model]
        deeper = {"num_hidden_layers": 4} if self.layout.vpp > 1 else {}
        hf_config = tiny_config(model.model_type, **model.hf_changes, **deeper)
        config = {"variable_seq_lengths": True, **dict(self.config)}
        if self.model == "images":
            hidden = hf_config.text_config.hidden_size
            hf_config.vision_config.update(
                {"deepstack_visual_indexes": [0], "out_hidden_size": hidden}
            )
            config["vit_attn_impl"] = "sdpa"
        job = model.job(self.lora, hf_config=hf_config, **config)
        flags: dict[str, Any] = dict.fromkeys(self.ddp, True)
        return dataclasses.replace(job, **flags)

    def _token_losses(self, step: int, model: Any, number: int) -> Tensor:
        config, is_last = get_model_config(model), get_attr_wrapped_model(model, "post_process")
        dice = random.Random(f"{self.seed} {step} {number}")
        samples = drawn_samples(dice, self.model == "images")
        while number == 0 and all(label == IGNORED for label in samples[0].labels):
            samples = drawn_samples(dice, self.model == "images")  # a step has some target
        inputs = collated(samples, self.is_packed, config.sequence_parallel)
        own, labels = inputs.pop("own"), inputs.pop("labels")
        if images := int((inputs["input_ids"] == IMAGE).sum()) // IMAGE_TOKENS:
            inputs |= _images(config.hf_config.vision_config, images)
        if not config.is_multimodal:  # which cuts its input by itself, after the embedding
            inputs["input_ids"] = inputs["input_ids"][:, own]
        if config.position_embedding_type == "mrope":
            inputs["position_ids"] = inputs["position_ids"].expand(3, -1, -1)
        output: Tensor = model(**inputs, labels=labels if is_last else None)
        return output[labels != IGNORED] if is_last else output


def _is_zero(name: str, *steps: Step) -> bool:
    """But for rounding, everywhere. Attention over one repeated word gives its keys no gradient."""
    rounding = torch.finfo(torch.float32).eps * steps[0].grad_norm
    return all(each.grads[name].norm() <= rounding for each in steps if name in each.grads)


def _images(vision: Any, count: int) -> dict[str, Tensor]:
    side, width = 2 * vision.spatial_merge_size, 3 * vision.temporal_patch_size
    return {
        "pixel_values": drawn(count * side**2, width * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, side, side]] * count),
    }


def job_from(seed: int) -> MegatronJob:
    dice = random.Random(seed)
    (name,) = dice.choices([*_MODELS], [_WEIGHTS.get(each, 1) for each in _MODELS])
    has_experts, lora = _MODELS[name].has_experts, dice.random() < 0.4
    layout = _layout(dice, has_experts, lora, name not in _NO_CP)
    if name not in _ANY_DEPTH:
        layout = dataclasses.replace(layout, vpp=1)
    config: dict[str, Any] = {}
    if dice.random() < 0.2:
        config |= {**_RECOMPUTE, "recompute_num_layers": 1}
    if layout.cp == 1 and dice.random() < 0.3:  # under CP, a mean is of each rank's own targets
        config["calculate_per_token_loss"] = False
    if has_experts:
        kinds = ["aux_loss", "seq_aux_loss", "global_aux_loss"]
        config["moe_router_load_balancing_type"] = dice.choice(kinds)
        config["moe_grouped_gemm"] = dice.random() < 0.7
    flags = ("distributed_optimizer", "overlap_grad_reduce")
    ddp = tuple(flag for flag in flags if dice.random() < 0.4)
    shortest = layout.dp * (layout.pp if layout.vpp > 1 else 1)
    windows = (2 * shortest,) * (STEPS - 1) + (dice.choice((1, 2)) * shortest,)
    is_packed = dice.random() < 0.6
    return MegatronJob(seed, name, lora, layout, is_packed, ddp, (*config.items(),), windows)


def _layout(dice: random.Random, has_experts: bool, lora: bool, allows_cp: bool) -> Layout:
    axes = ["tp", "cp", "dp", "pp"]
    chosen = {
        dice.choices(axes, (3, 3 * allows_cp, 3, 1))[0] for _ in range(dice.choice((1, 1, 2)))
    }
    tp, cp, dp, pp = (1 + (axis in chosen) for axis in axes)
    has_sp = tp > 1 and (has_experts or dice.random() < 0.7)
    ep = dice.choice((1, 2, 2)) if has_experts and tp * cp * dp > 1 else 1
    etp = dice.choice((1, 2)) if has_experts and not lora and 2 * ep <= tp * cp * dp else 1
    return Layout(tp, has_sp, ep, dp, cp, min(etp, tp), pp, dice.choice((1, pp)))

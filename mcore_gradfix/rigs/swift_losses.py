"""ms-swift's losses on a rank's part of the logits or samples, against the same on all of them."""

import collections
import functools
import importlib
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..patching.trial import Blank
from .steps import compared, drawn, own_shard

TOKENS = 6
_LABELS = torch.arange(TOKENS)[None]
_SHARDED = "swift.megatron.trainers.vocab_parallel_utils"


def _against_whole(loss: Any, vocabulary: int, layout: Layout, patches: Patches) -> Run:
    def gradient(cut: Any) -> dict[str, Tensor]:
        logits = cut(on_device(drawn(1, TOKENS, vocabulary))).requires_grad_()
        return {"logits": torch.autograd.grad(loss(logits.clone(), cut), logits)[0]}

    return compared(lambda: gradient(own_shard), lambda: gradient(torch.clone), layout, patches)


def _loss_of(kind: str, layout: Layout, labels: Tensor, teacher: Tensor | None = None) -> Any:
    """The trainer's own loss function, with no model behind it."""
    labels, teacher = on_device((labels, teacher))
    module = importlib.import_module(f"swift.megatron.trainers.{kind}")
    trainer = object.__new__(
        module.MegatronTrainer if teacher is None else module.MegatronGKDTrainer
    )
    trainer.args = Blank(context_parallel_size=layout.cp, calculate_per_token_loss=False)
    vars(trainer).update(beta=0.5, temperature=1.0, sft_alpha=0, _step=0, steps_per_generation=2)
    if teacher is None:
        return functools.partial(trainer.loss_func, labels=labels)
    taught = module.TeacherOutput(full_logits=teacher)
    taught.labels = labels
    return functools.partial(trainer.loss_func, labels=labels, teacher_output=taught)


def gkd(layout: Layout, patches: Patches, student: int, teacher: int) -> Run:
    def loss(logits: Tensor, cut: Any) -> Any:
        return _loss_of("gkd_trainer", layout, _LABELS, cut(drawn(1, TOKENS, teacher)))(logits)[0]

    return _against_whole(loss, student, layout, patches)


def across_cp(layout: Layout, patches: Patches, kind: str, prompt: int) -> Run:
    """The loss as Megatron's schedule scales it, and its gradient as DDP then averages it."""
    is_gkd, labels = kind == "gkd_trainer", _LABELS.masked_fill(prompt > _LABELS, -100)

    def gradient(on: Layout) -> dict[str, Tensor]:
        def own(whole: Tensor) -> Tensor:
            return whole.chunk(on.cp, 1)[dist.get_rank()]

        weight = on_device(drawn(1, TOKENS, 8)).requires_grad_()
        output = own(weight) * 1 if is_gkd else own(weight).square().sum(-1)
        loss = _loss_of(kind, on, own(labels), own(drawn(2, TOKENS, 8)[:1]) if is_gkd else None)
        # GKD counts its tokens from 4.6 on, and then insists on a per-token loss.
        per_token = is_gkd and len(loss(output.detach().clone())) == 3
        config = Blank(calculate_per_token_loss=per_token)
        scaled, tokens = schedules.forward_step_calc_loss(
            None, output, loss, config, None, False, 1, [], on.cp, True
        )
        (grad,) = torch.autograd.grad(scaled, weight)
        for total in (grad, tokens) if per_token else (grad,):  # or `tokens` may be the host's
            dist.all_reduce(total)
        return {"logits": grad / (tokens if per_token else on.cp)}

    return compared(lambda: gradient(layout), lambda: gradient(Layout()), layout, patches)


def infonce(layout: Layout, patches: Patches, per_token: bool) -> Run:
    """A sample is a query, its positive and some negatives. Only the last two have labels."""
    module = importlib.import_module("swift.megatron.trainers.embedding_trainer")
    negatives = (1, 2, 3, 1, 1, 4)

    def gradient(on: Layout) -> dict[str, Tensor]:
        weight = on_device(drawn(len(negatives), 2 + max(negatives), 8) / 4).requires_grad_()
        own = torch.arange(len(negatives)).chunk(on.dp)[dist.get_rank()].tolist()
        sentences = torch.cat([weight[sample, : 2 + negatives[sample]] for sample in own])
        labels = [label for sample in own for label in (1.0, *[0.0] * negatives[sample])]
        loss = module.loss_map["infonce"](
            Blank(calculate_per_token_loss=per_token),
            object.__new__(module.MegatronEmbeddingTrainer),
        )({"last_hidden_state": sentences}, on_device(torch.tensor(labels)))
        (grad,) = torch.autograd.grad(loss, weight)
        dist.all_reduce(grad)
        return {"embeddings": grad if per_token else grad / on.dp}

    return compared(lambda: gradient(layout), lambda: gradient(Layout()), layout, patches)


def token_mean(layout: Layout, patches: Patches, kind: str) -> Run:
    """GRPO's step of four samples, on policy. A token's gradient is minus its advantage's share."""
    module = importlib.import_module("swift.megatron.trainers.grpo_trainer")
    is_target = torch.arange(TOKENS) < torch.tensor([[2], [6], [3], [5]])
    advantages, count = drawn(len(is_target), 1), len(is_target) // layout.dp

    def found() -> dict[str, Tensor]:
        trainer = Blank(
            args=Blank(num_microbatches=count, report_to=()),
            unwrapped_models=[Blank(training=True)],
            _metrics={"train": collections.defaultdict(list)},
            _all_reduce_metric=dict,
            accelerator=Blank(),
        )
        vars(trainer).update(loss_type=kind, beta=0.0, epsilon_low=0.2, epsilon_high=1.2)
        vars(trainer).update(importance_sampling_level="token", _step=0, steps_per_generation=2)
        logps = on_device(drawn(len(is_target), TOKENS)).requires_grad_()
        mask, weights = on_device((is_target, advantages))
        for sample in range(dist.get_rank(), len(mask), layout.dp):
            own = slice(sample, sample + 1)
            batch: dict[str, Any] = {"completion_mask": mask[own], "num_items_in_batch": mask.sum()}
            batch |= {"old_per_token_logps": logps.detach()[own], "truncated_mask": None}
            # Later releases keep the batch in an object, with an advantage for each token.
            in_an_object = Blank(advantages=weights[own], **batch)
            data = batch | {"advantages": weights[sample], "grpo_batch": in_an_object}
            loss = functools.partial(module.MegatronGRPOTrainer.loss_func, trainer, data=data)
            schedules.forward_step_calc_loss(
                None, logps[own], loss, Blank(), None, False, count, [], 1, True
            )[0].backward()
        assert logps.grad is not None
        dist.all_reduce(logps.grad)
        return {"logps": logps.grad / layout.dp}

    expected = {"logps": -advantages * is_target / is_target.sum()}
    return compared(found, lambda: expected, layout, patches)


def grpo(layout: Layout, patches: Patches) -> Run:
    """The labels' log-probabilities, weighted as by advantages."""

    def loss(logits: Tensor, _: Any) -> Any:
        sharded = importlib.import_module(_SHARDED)
        labels, advantages = on_device((_LABELS, drawn(TOKENS)))
        return (sharded.compute_logps_and_entropy_from_logits(logits, labels)[0] * advantages).sum()

    return _against_whole(loss, 8, layout, patches)

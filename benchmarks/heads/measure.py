"""Measure on the stack that is on the path. Exits with 1 if a head is wrong with the patches on."""

import argparse
import contextlib
import fnmatch
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from benchmarks import results
from mcore_gradfix import GradfixError
from mcore_gradfix.check.trainers.transformers.comparable import remove_chance
from mcore_gradfix.check.trainers.transformers.vocabulary import fold_ids
from mcore_gradfix.compare.step import Step
from mcore_gradfix.cpu import RankError
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.output import silence
from mcore_gradfix.harness.runs import Patches, run_patched
from mcore_gradfix.rigs.trainer.jobs import with_balancing
from mcore_gradfix.rigs.trainer.step import TrainerJob, collate, take_step, whole_batch

from .jobs import BALANCED, VOCABULARY, Head, every_head, job_of
from .show import LAYOUTS, NAME, RIGHT, STOPS, WRONG

_AT_A_TIME = 24
_OF_A_TENSOR, _OF_ALL = 1e-3, 1e-5
"""The second part of the tolerance is for a tensor whose gradient is all rounding."""
_LAYOUTS = dict(zip(LAYOUTS, (Layout(), Layout(dp=2), Layout(tp=2)), strict=True))


def _on_ranks(
    work: Callable[[Head], Any], heads: Sequence[Head], ranks: int, patches: Patches
) -> dict[Head, list[Any]]:
    """Several heads share the ranks' start. What fails is a string."""

    def attempt(head: Head) -> Any:
        try:
            return work(head)
        except GradfixError:
            return STOPS
        except Exception as error:
            return f"fails: {type(error).__name__}: {error!s:.100}"

    try:
        found = run_patched(lambda: [*map(attempt, heads)], ranks, patches, timeout=600, idle=8)
    except RankError as error:
        if len(heads) == 1:
            return {heads[0]: [f"fails: {error.summary}"]}
        halves = heads[: len(heads) // 2], heads[len(heads) // 2 :]
        return {
            h: each for half in halves for h, each in _on_ranks(work, half, ranks, patches).items()
        }
    return {head: [each[place] for each in found] for place, head in enumerate(heads)}


def _reference(head: Head) -> tuple[Step, bool] | str:
    """With whether the model has a TP plan."""
    job = job_of(head)
    model = job.build(Layout()).train()
    if not _keeps_samples_apart(model, job):
        return "has no whole batch: a sample's output depends on the others, or on chance"
    found = (with_balancing if head.head == BALANCED else whole_batch)(job)
    if not 0 < found.grad_norm < math.inf:
        return "fails: no finite gradient on one process"
    return found, bool(model.tp_plan and model.config.get_text_config().base_model_tp_plan)


@torch.no_grad()
def _keeps_samples_apart(model: Any, job: TrainerJob) -> bool:
    def last_outputs(samples: Any) -> Any:
        output = model(**collate(samples))
        return output.get("logits", output.get("start_logits"))[-job.micro_batch :]

    whole, part = last_outputs(job.samples), last_outputs(job.samples[-job.micro_batch :])
    return bool(whole.shape == part.shape and (whole - part).norm() <= _OF_A_TENSOR * whole.norm())


def _verdict(head: Head, layout: Layout, reference: Step) -> str:
    job = job_of(head)
    if layout.world_size == 1:
        os.environ["LOCAL_RANK"] = "-1"
    step = take_step(job, layout, reference.weights)
    slack = _OF_ALL * reference.grad_norm
    off = [
        name
        for name, grad in reference.grads.items()
        if not (step.grads[name] - grad).norm() <= _OF_A_TENSOR * grad.norm() + slack
    ]
    off += ["the norm"] * (
        not math.isclose(step.grad_norm, reference.grad_norm, rel_tol=_OF_A_TENSOR)
    )
    ratio = step.grad_norm / reference.grad_norm
    return f"{WRONG}: {len(off)} such as {off[0]}, norm x{ratio:.3g}" if off else RIGHT


def _measured(heads: Sequence[Head]) -> dict[str, Any]:
    references = {h: each[0] for h, each in _on_ranks(_reference, heads, 1, None).items()}
    found: dict[Head, Any] = {
        h: each if isinstance(each, str) else {} for h, each in references.items()
    }
    for name, layout in _LAYOUTS.items():
        due = [
            h for h in heads if isinstance(found[h], dict) and (layout.tp == 1 or references[h][1])
        ]
        due = [head for head in due if layout.tp == 1 or head.head in _UNDER_TP]

        def work(head: Head, layout: Layout = layout) -> str:
            return _verdict(head, layout, references[head][0])

        for patches in (None, dict[str, Any]()) if due else ():
            for head, ranks in _on_ranks(work, due, layout.world_size, patches).items():
                found[head].setdefault(name, []).append(max(ranks, key=RIGHT.__ne__))
    return {str(head): each for head, each in found.items()}


_UNDER_TP = ("CausalLM", "ImageTextToText")
"""A type's other heads have the same plan."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="TYPE:HEAD", help="measure only these again")
    patterns = parser.parse_args().patterns
    torch.set_num_threads(1)  # a fork would lose the others
    fold_ids(VOCABULARY)
    remove_chance()
    heads = [h for h in every_head() if any(fnmatch.fnmatch(str(h), p) for p in patterns or "*")]
    figures: dict[str, Any] = results.load(NAME).figures if patterns else {}
    for start in range(0, len(heads), _AT_A_TIME):
        some = heads[start : start + _AT_A_TIME]
        with silence(errors_too=True):
            _build(some)
            figures |= (found := _measured(some))
        print(*(f"{head} {each}" for head, each in found.items()), sep="\n", flush=True)
        results.save(NAME, figures, ("torch", "transformers", "accelerate"))
    runs = (run for each in figures.values() if isinstance(each, Mapping) for run in each.values())
    return int(any(on.startswith(WRONG) or (off == RIGHT and on != RIGHT) for off, on in runs))


def _build(heads: Sequence[Head]) -> None:
    """Once here, and not in each run. One that fails does so again on a rank, which says why."""
    job_of.cache_clear()
    for head in heads:
        with contextlib.suppress(Exception):
            job_of(head)

"""Pretrain a model, then fine-tune it on one rank, unpatched and patched.

Each phase has 300 steps, of 8 sequences of 64 characters in an order that the seed sets, with
Megatron's distributed Adam and a cosine schedule. LoRA has rank 8. There is no dropout or auxiliary
loss. An unpatched run has all of its faults at once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mcore_gradfix.harness.layout import Layout

from . import text
from .batches import TextBatches
from .cases import CONTROL, ONE_RANK, RUNS, UNPATCHED, Case
from .train import held_out_losses, job_for, starting_point, train
from .weights import Weights, assembled, distance, rounded_otherwise

_PRETRAINING_RATE = 5e-3


def measure(case: Case, steps: int, seeds: Sequence[int]) -> dict[str, Any]:
    """For each seed, which orders the data, and each run: its curves and its checkpoint's loss."""
    to_train_on, held_out = text.prose()
    exam = TextBatches(windows=held_out)
    start, sections = starting_point(job_for(case, exam), _pretrained(case, steps))
    results: list[dict[str, dict[str, Any]]] = []
    checkpoints = [start]
    for seed in seeds:
        job = job_for(case, TextBatches(windows=to_train_on, seed=seed))
        results.append({})
        for run in RUNS:
            layout = Layout() if run in (ONE_RANK, CONTROL) else case.layout
            first = rounded_otherwise(start, seed) if run == CONTROL else start
            ranks = train(job, layout, first, steps, case.learning_rate, run != UNPATCHED)
            moments = list(zip(*(rank.snapshots for rank in ranks), strict=True))
            saved = [assembled(each, start, sections) for each in moments]
            checkpoints.append(saved[-1])
            curves: dict[str, Any] = {"loss": ranks[0].losses, "norm": ranks[0].norms}
            results[-1][run] = curves
            if run == ONE_RANK:
                reference, travelled = saved, [distance(each, start) for each in saved]
            else:
                others = [assembled(each, start, sections, last_replica=True) for each in moments]
                curves["drift"] = _over(travelled, saved, others)
                curves["distance"] = _over(travelled, saved, reference)
            print(f"{case.title}, seed {seed}, {run}: loss {ranks[0].losses[-1]:.4f}", flush=True)

    before, *after = held_out_losses(job_for(case, exam), checkpoints, exam.in_an_epoch)
    for curves, loss in zip((seed[run] for seed in results for run in RUNS), after, strict=True):
        curves["held_out"] = loss
    return {
        "parameters": sum(w.numel() for name, w in start.items() if ".lora_" not in name),
        "held_out_before": before,
        "seeds": results,
    }


def _pretrained(case: Case, steps: int) -> Weights:
    base = dataclasses.replace(case, lora=False)
    job = job_for(base, TextBatches(windows=text.source_code()))
    return train(job, Layout(), None, steps, _PRETRAINING_RATE, patched=True)[0].snapshots[-1]


def _over(scales: list[float], ones: list[Weights], others: list[Weights]) -> list[float]:
    return [distance(a, b) / scale for scale, a, b in zip(scales, ones, others, strict=True)]

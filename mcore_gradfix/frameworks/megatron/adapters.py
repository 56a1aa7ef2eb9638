"""The one rule for adapters, whoever builds them: a replica sees the tokens that its base sees.

- On a replicated base, a replicated parameter takes the base weight's own policy.
- On a sharded base, its gradient is partial if the base runs on shards of the sequence, and
  complete if it runs on the whole sequence.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ...patching.context import Context
from .sync import Sync, has_policy, set_sync, sync_of

Needs = Iterator[tuple[Any, Sync]]
"""Replicated parameters, each with the reduction over TP that its gradient calls for."""


def on_replicated_base(base_weight: Any, replicas: Iterable[Any], sequence_parallel: bool) -> Needs:
    if has_policy(base_weight):
        for parameter in replicas:
            yield parameter, sync_of(base_weight, sequence_parallel)


def on_sharded_base(replicas: Iterable[Any], runs_on_sequence_shards: bool) -> Needs:
    for parameter in replicas:
        yield parameter, Sync.SUM if runs_on_sequence_shards else Sync.NONE


def retag(context: Context, needs: Needs, config: Any) -> None:
    tp = config.tensor_model_parallel_size
    if tp == 1:
        return
    for parameter, needed in needs:
        present = sync_of(parameter, config.sequence_parallel)
        if needed is Sync.NONE and present is not Sync.SUM:
            continue  # averaging a complete gradient does no harm
        corrected = Sync.SUM if needed is Sync.SUM else Sync.AVERAGE
        if corrected is not present:
            set_sync(parameter, corrected)
            context.changed(_describe(present, corrected, tp), int(parameter.requires_grad))


def _describe(present: Sync, corrected: Sync, tp: int) -> str:
    return {
        (Sync.SUM, Sync.AVERAGE): f"averaged over TP, not summed (removed x{tp})",
        (Sync.AVERAGE, Sync.SUM): f"summed over TP, not averaged (removed /{tp})",
        (Sync.NONE, Sync.SUM): "summed over TP (was partial)",
        (Sync.NONE, Sync.AVERAGE): "averaged over TP like the base",
    }[present, corrected]

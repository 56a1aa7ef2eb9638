"""msprobe on a Megatron model, with what it logs put under the one-rank model's names."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.record import monitor
from mcore_gradfix.diff.tolerance import Tolerance
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.harness.weights import parameters_by_global_name, stacked_experts

Logged = dict[str, monitor.Row]


def watch(trainer: Trainer, folder: Path) -> Callable[[], Logged]:
    """Call the result after the first step."""
    own = folder / str(os.getpid())
    attached = monitor.attach(own, trainer.ddps, trainer.optimizer, monitor.STATISTICS)
    # Under EP, statistics cannot tell which experts a stacked weight holds.
    theirs, stacked = attached.param2name, stacked_experts(trainer.chunks)
    named = parameters_by_global_name(trainer.chunks).items()
    names = {
        theirs[each].partition(":")[2]: name  # after the virtual stage
        for name, each in named
        if each in theirs and name not in stacked
    }
    return lambda: {names[n]: row for n, (row,) in monitor.logged(own).items() if n in names}


def differing(one_rank: Logged, ranks: Sequence[Logged]) -> list[str]:
    rows = defaultdict(list)
    for name, row in (each for rank in ranks for each in rank.items()):
        rows[name].append(row)
    return monitor.apart(one_rank, rows, Tolerance.of("fp32"))

"""msprobe on a Megatron model, with what it logs put under the one-rank model's names."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.record import monitor
from mcore_gradfix.diff.tolerance import TOLERANCES
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.harness.weights import parameters_by_global_name

Logged = dict[str, monitor.Row]


def watch(trainer: Trainer, folder: Path) -> Callable[[], Logged]:
    """Call the result after the first step."""
    own = folder / str(os.getpid())
    attached = monitor.attach(own, trainer.ddps, trainer.optimizer, monitor.STATISTICS)
    named, theirs = parameters_by_global_name(trainer.chunks).items(), attached.param2name
    # Its names start with the virtual stage.
    names = {theirs[each].partition(":")[2]: name for name, each in named if each in theirs}
    return lambda: {names[n]: row for n, (row,) in monitor.logged(own).items() if n in names}


def differing(one_rank: Logged, ranks: Sequence[Logged]) -> list[str]:
    rows = defaultdict(list)
    for name, row in (each for rank in ranks for each in rank.items()):
        rows[name].append(row)
    return monitor.apart(one_rank, rows, TOLERANCES["fp32"])

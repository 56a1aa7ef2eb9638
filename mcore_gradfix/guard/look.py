"""One guarded step on one rank: sample, exchange, and note what this rank can tell.

An error in local work becomes a note, and the rank goes on to the same collectives as its peers,
with nothing to send. The guard must neither end a sound job nor leave it waiting.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..frameworks.megatron.summing import megatron_sums_without_sp
from ..frameworks.megatron.sync import Sync, reduction_of
from ..patching.exchange import gather
from . import aliasing, norm, replicas, tensor_parallel
from .causes import Cause, Note
from .grid import Grid
from .inventory import Entry, trainable
from .memory import Memory
from .patterns import with_patterns
from .sketch import WIDTH, Probe, is_readable
from .table import Peers, ids_of

_ROW = np.dtype(
    [
        ("id", np.uint64),
        *((name, np.int64) for name in ("size", "start", "stop", "weight_count")),
        *((name, np.float32, WIDTH) for name in ("weights", "before", "after")),
    ]
)


@contextlib.contextmanager
def _only_reading() -> Iterator[None]:
    """A mode, such as `torch.set_default_device`'s, would run Python for each look at a tensor.

    Autograd records each view even under `no_grad`, which doubles the time to make one.
    """
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        yield


def _has_peers(group: Any) -> bool:
    return group is not None and group.size() > 1


class Look:
    """Made just before the TP reduction."""

    def __init__(self, model: list[Any], config: Any, grid: Grid, memory: Memory, step: int):
        self.grid, self._config, self._memory, self._step = grid, config, memory, step
        self._notes: list[Note] = []
        self._entries: list[Entry] = []
        self._rows: NDArray[Any] = np.zeros(0, _ROW)
        self._gradients: list[Probe] = []
        device = torch.empty(0, device=torch.cuda.current_device()).device
        with self._attempt(), _only_reading():
            self._sample(trainable(model, grid), device)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notes.append(Note(Cause.FAILED.name, detail=repr(error)[:300]))

    def _sample(self, entries: list[Entry], device: torch.device) -> None:
        """Only what will be compared is read: most parameters are shards, with no TP replica."""
        weights, early, late = [], [], []
        has_tp_peers = self.grid.tp.size() > 1 or self.grid.expert_tp is not None
        has_dp_peers = [_has_peers(group) for group in (self.grid.dp, self.grid.expert_dp)]
        for row, entry in enumerate(entries):
            over_tp = has_tp_peers and (not entry.is_shard or self._may_be_misplaced(entry))
            over_dp = has_dp_peers[entry.in_expert_group]
            if over_tp or over_dp or entry.is_tied:
                if is_readable(entry.parameter, device):
                    weights.append(row)
                else:
                    self._notes.append(entry.note(Cause.UNREADABLE, "weights are"))
            if entry.gradient is None:
                continue
            if not is_readable(entry.gradient, device):
                self._notes.append(entry.note(Cause.UNREADABLE, "gradient is"))
                entry.gradient = None
            elif over_tp:
                early.append(row)
            elif entry.is_tied or (over_dp and not entry.is_scattered):
                late.append(row)

        rows = np.zeros(len(entries), _ROW)
        rows["id"], rows["size"] = ids_of(entries), [entry.size for entry in entries]
        rows["start"] = [entry.kept.start for entry in entries]
        rows["stop"] = [entry.kept.stop for entry in entries]
        probe = Probe.of_weights(entries, weights, self._step)
        probe.read_into(rows["weights"])
        rows["weight_count"][probe.rows] = probe.counts
        probes = [Probe.of_gradients(entries, each, self._step) for each in (early, late)]
        probes[0].read_into(rows["before"])
        self._entries, self._rows, self._gradients = entries, rows, probes

    def _may_be_misplaced(self, entry: Entry) -> bool:
        return entry.in_experts and not entry.in_expert_group and bool(self.grid.expert_stride)

    def judge_gradients(self) -> list[Note]:
        """After the last reduction."""
        reductions: list[Sync] = []
        with self._attempt(), _only_reading():
            reductions = self._after_reductions()
        if len(reductions) < len(self._entries):
            self._entries, self._rows = [], self._rows[:0]
        for peers, rows in self._circles(reductions):
            if peers.size > 1:
                self._judge_among(peers, rows, reductions)
        self._judge_replicas()
        with self._attempt():
            self._notes = with_patterns(self._notes, [entry.key[1] for entry in self._entries])
        self._rows = self._rows["id"].copy()  # all that the norm needs
        notes, self._notes = self._notes, []
        return notes + self._memory.lasting

    def _after_reductions(self) -> list[Sync]:
        while self._gradients:
            self._gradients.pop().read_into(self._rows["after"])
        self._notes += aliasing.judge(
            [e for e in self._entries if e.gradient is not None and e.size]
        )
        # Only now, since patches set tags inside the reduction.
        heeds = bool(megatron_sums_without_sp())  # if it is unknown, its effect will show
        reduces = self.grid.tp.size() > 1
        return [
            reduction_of(entry.key[1], entry.parameter, self._config, heeds)
            if reduces
            else Sync.NONE
            for entry in self._entries
        ]

    def _circles(self, reductions: list[Sync]) -> list[tuple[Peers, list[int]]]:
        """Each set of peers, with the rows that are compared among them."""
        grid, stride = self.grid, self.grid.expert_stride
        dense: list[int] = []
        misplaced: list[int] = []
        experts: list[int] = []
        for row, (entry, reduction) in enumerate(zip(self._entries, reductions, strict=True)):
            if entry.in_expert_group and reduction is Sync.NONE:
                experts.append(row)
            elif stride and self._may_be_misplaced(entry) and reduction is Sync.NONE:
                misplaced.append(row)
            else:
                dense.append(row)
        copies = Peers("TP ranks", grid.tp if stride else None, stride or 1, hold_copies=True)
        return [
            (Peers("TP ranks", grid.tp), dense),
            (copies, misplaced),
            (Peers("expert-TP ranks", grid.expert_tp), experts),
        ]

    def _judge_among(self, peers: Peers, rows: list[int], reductions: list[Sync]) -> None:
        if not peers.hold_copies:  # shards by their layer need not travel
            shards = [row for row in rows if self._entries[row].is_shard]
            rows = [row for row in rows if not self._entries[row].is_shard]
            self._notes += tensor_parallel.judge_shards(
                ((self._entries[row], reductions[row]) for row in shards), self._memory
            )
        gathered = peers.gather(self._rows[rows])
        with self._attempt():
            entries = [self._entries[row] for row in rows]
            tagged = [reductions[row] for row in rows]
            self._notes += tensor_parallel.judge(peers, entries, tagged, gathered, self._memory)

    def _judge_replicas(self) -> None:
        grid, entries = self.grid, self._entries
        table = replicas.summary(self._rows)
        dense = [row for row, entry in enumerate(entries) if not entry.in_expert_group]
        experts = [row for row, entry in enumerate(entries) if entry.in_expert_group]
        tied = [row for row, entry in enumerate(entries) if entry.is_tied]
        data_ranks = "DP or CP ranks" if self._config.context_parallel_size > 1 else "DP ranks"
        for label, rows, bounds in (
            (data_ranks, dense, replicas.over_group(grid.dp, table[dense])),
            ("expert-DP ranks", experts, replicas.over_group(grid.expert_dp, table[experts])),
            ("the tied copies", tied, replicas.over_stages(grid.pp, table[tied])),
        ):
            if bounds:
                with self._attempt():
                    chosen = [entries[row] for row in rows]
                    self._notes += replicas.judge(
                        label, chosen, bounds, self._memory, share_range=rows is tied
                    )

    def judge_norm(self, optimizer: Any) -> list[Note]:
        """Once the optimizer has its gradients."""
        rows = np.zeros(len(self._entries), norm.ROW)
        rows["id"] = self._rows
        with self._attempt(), _only_reading():
            counted = norm.counted_by(optimizer)
            found = [counted.get(id(entry.parameter)) for entry in self._entries]
            rows["is_held"] = [each is not None for each in found]
            rows["is_counted"] = [bool(each) for each in found]
        tied, copies = [], b""
        for peers, chosen in self._circles([Sync.NONE] * len(rows)):
            gathered = peers.gather(rows[chosen])
            with self._attempt():
                entries = [self._entries[row] for row in chosen]
                self._notes += norm.judge(peers, entries, gathered, self._memory)
                for row, entry in enumerate(entries):
                    if entry.is_tied and gathered[0]["is_held"][:, row].all():
                        tied.append(entry)
                        copies += bytes([bool(gathered[0]["is_counted"][:, row].any())])
        return [*self._notes, *norm.judge_tied(tied, gather(self.grid.pp, copies))]

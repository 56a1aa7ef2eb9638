"""One guarded step on one rank: sample, exchange, and observe what this rank can tell.

An error in local work is observed too, and the rank goes on to the same collectives as its peers,
with nothing to send. The guard must neither end a sound job nor leave it waiting.

TP ranks exchange their samples. DP ranks exchange only a hash for each parameter, so the cost does
not grow with DP. Under the distributed optimizer no two of them keep the same gradient, so only
their weights are compared.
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
from .checks import aliasing, grad_norm, replicas, tensor_parallel
from .diagnoses import Diagnosis, Observation
from .history import History
from .parameters import ParamInfo, ids_of, trainable_params
from .process_groups import PeerGroup, ProcessGroups, has_peers
from .sampling import SAMPLE_SIZE, GradientSampler, is_readable, read_weights
from .sync_patterns import with_patterns

_ROW = np.dtype(
    [
        ("id", np.uint64),
        *((name, np.int64) for name in ("size", "start", "stop", "weight_count")),
        *((name, np.float32, SAMPLE_SIZE) for name in ("weights", "before", "after")),
    ]
)


@contextlib.contextmanager
def _only_reading() -> Iterator[None]:
    """A mode, such as `torch.set_default_device`'s, would run Python for each read of a tensor.

    Autograd records each view even under `no_grad`, which doubles the time to make one.
    """
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        yield


class StepCheck:
    """Made just before the TP reduction."""

    def __init__(
        self, model: list[Any], config: Any, groups: ProcessGroups, history: History, step: int
    ):
        self.groups, self._config, self._history, self._step = groups, config, history, step
        self._observed: list[Observation] = []
        self._params: list[ParamInfo] = []
        self._rows: NDArray[Any] = np.zeros(0, _ROW)
        self._gradients: list[GradientSampler] = []
        device = torch.empty(0, device=torch.cuda.current_device()).device
        with self._catching_errors(), _only_reading():
            self._sample(trainable_params(model, groups), device)

    @contextlib.contextmanager
    def _catching_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._observed.append(Observation(Diagnosis.FAILED.name, detail=repr(error)[:300]))

    def _sample(self, params: list[ParamInfo], device: torch.device) -> None:
        """Only what will be compared is read: most parameters are shards, with no TP replica."""
        weights, early, late = [], [], []
        has_tp_peers = self.groups.tp.size() > 1 or self.groups.expert_tp is not None
        has_dp_peers = [has_peers(group) for group in (self.groups.dp, self.groups.expert_dp)]
        for row, param in enumerate(params):
            over_tp = has_tp_peers and (not param.is_shard or self._may_be_misplaced(param))
            over_dp = has_dp_peers[param.in_expert_group]
            if over_tp or over_dp or param.is_tied:
                if is_readable(param.parameter, device):
                    weights.append(row)
                else:
                    self._observed.append(param.observe(Diagnosis.UNREADABLE, "weights are"))
            if param.gradient is None:
                continue
            if not is_readable(param.gradient, device):
                self._observed.append(param.observe(Diagnosis.UNREADABLE, "gradient is"))
                param.gradient = None
            elif over_tp:
                early.append(row)
            elif param.is_tied or (over_dp and not param.is_scattered):
                late.append(row)

        rows = np.zeros(len(params), _ROW)
        rows["id"], rows["size"] = ids_of(params), [param.size for param in params]
        rows["start"] = [param.owned.start for param in params]
        rows["stop"] = [param.owned.stop for param in params]
        read = read_weights([params[row] for row in weights], self._step)
        rows["weights"][weights], rows["weight_count"][weights] = read
        samplers = [GradientSampler(params, each, self._step) for each in (early, late)]
        samplers[0].read_into(rows["before"])
        self._params, self._rows, self._gradients = params, rows, samplers

    def _may_be_misplaced(self, param: ParamInfo) -> bool:
        return param.in_experts and not param.in_expert_group and bool(self.groups.expert_stride)

    def judge_gradients(self) -> list[Observation]:
        """After the last reduction."""
        reductions: list[Sync] = []
        with self._catching_errors(), _only_reading():
            reductions = self._after_reductions()
        if len(reductions) < len(self._params):
            self._params, self._rows = [], self._rows[:0]
        for peers, rows in self._peer_groups(reductions):
            if peers.size > 1:
                self._judge_among(peers, rows, reductions)
        self._judge_replicas()
        with self._catching_errors():
            self._observed = with_patterns(self._observed, [param.name for param in self._params])
        self._rows = self._rows["id"].copy()  # all that the norm needs
        observed, self._observed = self._observed, []
        return observed + self._history.never_judged

    def _after_reductions(self) -> list[Sync]:
        while self._gradients:
            self._gradients.pop().read_into(self._rows["after"])
        self._observed += aliasing.judge(
            p for p in self._params if p.gradient is not None and p.size
        )
        # Only now, since patches set tags inside the reduction.
        heeds = bool(megatron_sums_without_sp())  # if it is unknown, its effect will show
        reduces = self.groups.tp.size() > 1
        return [
            reduction_of(param.name, param.parameter, self._config, heeds) if reduces else Sync.NONE
            for param in self._params
        ]

    def _peer_groups(self, reductions: list[Sync]) -> list[tuple[PeerGroup, list[int]]]:
        """Each set of peers, with the rows that are compared among them."""
        groups, stride = self.groups, self.groups.expert_stride
        dense: list[int] = []
        misplaced: list[int] = []
        experts: list[int] = []
        for row, (param, reduction) in enumerate(zip(self._params, reductions, strict=True)):
            if param.in_expert_group and reduction is Sync.NONE:
                experts.append(row)
            elif self._may_be_misplaced(param) and reduction is Sync.NONE:
                misplaced.append(row)
            else:
                dense.append(row)
        copies = PeerGroup("TP ranks", groups.tp if stride else None, stride or 1, hold_copies=True)
        return [
            (PeerGroup("TP ranks", groups.tp), dense),
            (copies, misplaced),
            (PeerGroup("expert-TP ranks", groups.expert_tp), experts),
        ]

    def _judge_among(self, peers: PeerGroup, rows: list[int], reductions: list[Sync]) -> None:
        if not peers.hold_copies:  # shards by their layer need not travel
            shards = [row for row in rows if self._params[row].is_shard]
            rows = [row for row in rows if not self._params[row].is_shard]
            self._observed += tensor_parallel.judge_shards(
                ((self._params[row], reductions[row]) for row in shards), self._history
            )
        gathered = peers.gather(self._rows[rows])
        with self._catching_errors():
            params = [self._params[row] for row in rows]
            tagged = [reductions[row] for row in rows]
            self._observed += tensor_parallel.judge(peers, params, tagged, gathered, self._history)

    def _judge_replicas(self) -> None:
        groups, params = self.groups, self._params
        summary = replicas.summarise(self._rows)
        dense = [row for row, param in enumerate(params) if not param.in_expert_group]
        experts = [row for row, param in enumerate(params) if param.in_expert_group]
        tied = [row for row, param in enumerate(params) if param.is_tied]
        data_ranks = "DP or CP ranks" if self._config.context_parallel_size > 1 else "DP ranks"
        for label, rows, bounds in (
            (data_ranks, dense, replicas.over_group(groups.dp, summary[dense])),
            ("expert-DP ranks", experts, replicas.over_group(groups.expert_dp, summary[experts])),
            ("the tied copies", tied, replicas.over_stages(groups.pp, summary[tied])),
        ):
            if bounds:
                with self._catching_errors():
                    chosen = [params[row] for row in rows]
                    self._observed += replicas.judge(
                        label, chosen, bounds, self._history, share_range=rows is tied
                    )

    def judge_norm(self, optimizer: Any) -> list[Observation]:
        """Once the optimizer has its gradients."""
        rows = np.zeros(len(self._params), grad_norm.ROW)
        rows["id"] = self._rows
        with self._catching_errors(), _only_reading():
            counted = grad_norm.counted_by(optimizer)
            found = [counted.get(id(param.parameter)) for param in self._params]
            rows["is_held"] = [each is not None for each in found]
            rows["is_counted"] = [bool(each) for each in found]
        tied, copies = [], b""
        for peers, chosen in self._peer_groups([Sync.NONE] * len(rows)):
            gathered = peers.gather(rows[chosen])
            with self._catching_errors():
                params = [self._params[row] for row in chosen]
                self._observed += grad_norm.judge(peers, params, gathered, self._history)
                for row, param in enumerate(params):
                    if param.is_tied and gathered[0]["is_held"][:, row].all():
                        tied.append(param)
                        copies += bytes([bool(gathered[0]["is_counted"][:, row].any())])
        return [*self._observed, *grad_norm.judge_tied(tied, gather(self.groups.pp, copies))]

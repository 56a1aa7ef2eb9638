"""One guarded step of a data-parallel engine on one rank.

As in `step_check`, an error in local work is observed, and the rank goes on to the same collectives
as its peers. Their shapes follow from the trained parameters, which every rank has alike.

The micro-batches' shares are not judged for sparse gradients, a pipeline's tied weights, or
parameters under Muon.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..patching.framework import DataParallel, GradientPart
from .checks import step_sum
from .diagnoses import Diagnosis, Observation
from .micro_batches import BINS, MicroBatches, positions, sample
from .sampling import SAMPLE_SIZE

_APART_OVER_TP = 0.05
_NORM_TOLERANCE = 0.02


class EngineCheck:
    """Made just before the update. `micro_batches` is `None` if the guard came in mid-step."""

    def __init__(
        self,
        engine: Any,
        reader: DataParallel,
        gradients: Callable[[Any], Iterable[GradientPart]],
        micro_batches: MicroBatches | None,
        foreign: set[str],
    ) -> None:
        self._engine, self._micro_batches = engine, micro_batches
        self._reader, self._gradients = reader, gradients
        self._foreign = foreign
        """Parameters that other code gives a gradient, as the first step shows."""
        self._named = reader.trained(engine)
        self._stage = reader.stage(engine)
        self._observed: list[Observation] = []
        self._hooks = contextlib.ExitStack()
        # For each parameter: weights, the reduced gradient, and where this rank holds that.
        shape = 3, len(self._named), SAMPLE_SIZE
        self._samples = torch.zeros(shape, dtype=torch.float32, device=reader.device(engine))
        self._squares = torch.zeros((), dtype=torch.float32, device=reader.device(engine))
        self._norm, self._scale = math.nan, reader.loss_scale(engine)
        self._around_clipping: list[Tensor] = []
        """The size of the gradients before and after, where the engine clips them in place."""

    @contextlib.contextmanager
    def _catching_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._observed.append(Observation(Diagnosis.FAILED.name, detail=repr(error)[:300]))
            self._squares.fill_(math.nan)  # so that no rank judges by what this one lacks

    def _observe(self, diagnosis: Diagnosis, names: Sequence[str], detail: str = "") -> None:
        self._observed += (Observation(diagnosis.name, n, self._stage, detail) for n in names)

    @torch.no_grad()
    def judge_gradients(self, is_first_step: bool) -> list[Observation]:
        with self._catching_errors():
            self._read()
        dist.all_reduce(self._squares)
        self._norm = math.sqrt(self._squares.item()) / self._scale
        if not math.isfinite(self._norm):
            self._observed.append(Observation(Diagnosis.NOT_FINITE.name))
        for label, group, rows in self._replicas():
            self._judge_among(label, group, rows, is_first_step)
        self._judge_over_tp()
        observed, self._observed = self._observed, []
        return observed

    def _read(self) -> None:
        weights, gradients, is_held = self._samples
        rows = {parameter: row for row, parameter in enumerate(self._named.values())}
        for parameter, row in rows.items():
            if self._reader.size_if_partitioned(parameter) is None:  # or it has no replicas
                found = sample(parameter.reshape(-1), positions(self._reader.size(parameter)))
                weights[row, : len(found)] = found
        for parameter, start, values in self._gradients(self._engine):
            if parameter not in rows:
                continue
            at = positions(self._reader.size(parameter))
            first = len(range(0, start, at.step))
            found = sample(values, range(at.step * first - start, max(0, at.stop - start), at.step))
            gradients[rows[parameter], first : first + len(found)] = found
            is_held[rows[parameter], first : first + len(found)] = 1
            if share := self._reader.share_of_the_norm(self._engine, parameter):
                norm = torch.linalg.vector_norm(values, dtype=torch.float32)
                self._squares += share * norm.square().to(self._squares)
        optimizer = self._reader.optimizer_after_clipping(self._engine)
        if isinstance(optimizer, torch.optim.Optimizer):
            self._measure_clipping(optimizer, (each.grad for each in rows if each.grad is not None))

    def _measure_clipping(self, optimizer: Any, gradients: Iterable[Tensor]) -> None:
        """Not after the update: an optimizer may work in the gradient's memory, as Muon does."""
        dense = [each for each in gradients if not each.is_sparse]
        if not dense:
            return

        def measure(*_: Any) -> None:
            self._around_clipping.append(torch.stack([each.norm().float() for each in dense]).sum())

        measure()
        self._hooks.enter_context(optimizer.register_step_pre_hook(measure))

    def close(self) -> None:
        self._hooks.close()

    def _replicas(self) -> Iterator[tuple[str, Any, list[int]]]:
        by_group: dict[str, list[int]] = {"": []}
        for row, parameter in enumerate(self._named.values()):
            by_group.setdefault(self._reader.expert_group(parameter), []).append(row)
        for name in sorted(by_group):
            label = "expert-DP ranks" if name else "DP ranks"
            if by_group[name]:
                yield label, self._reader.replicas(self._engine, name), by_group[name]

    def _judge_among(self, label: str, group: Any, rows: list[int], is_first_step: bool) -> None:
        weights, gradients, is_held = self._samples[:, rows]
        is_whole = self._reader.keeps_gradients_whole(self._engine)
        spread = _spread(torch.stack([weights, gradients * is_whole]), group)
        # One sum: each micro-batch, the reduced gradient, its holders, and who could not read it.
        table = gradients.new_zeros((BINS + 3, *gradients.shape))
        table[BINS], table[BINS + 1] = gradients, is_held
        if self._micro_batches is None:
            table[-1] = 1
        else:
            table[:BINS] = self._micro_batches.samples[:, rows]
            table[
                -1, [n for n, row in enumerate(rows) if row in self._micro_batches.unreadable]
            ] = 1
        dist.all_reduce(table, group=group)
        self._samples[1, rows] = table[BINS] = table[BINS] / table[BINS + 1].clamp(min=1)
        if not math.isfinite(self._norm):
            return
        with self._catching_errors():
            names = np.array([*self._named], object)[rows]
            apart = (spread > 0).any(-1).cpu().numpy()
            self._observe(Diagnosis.WEIGHTS_DIFFER, [*names[apart[0]]], label)
            self._observe(Diagnosis.GRADIENTS_DIFFER, [*names[apart[1]]], label)
            if self._micro_batches is not None:
                self._judge_the_sum(
                    names, table.double().cpu().numpy(), group.size(), is_first_step
                )

    def _judge_the_sum(self, names: Any, table: Any, replicas: int, is_first_step: bool) -> None:
        assert self._micro_batches is not None
        count = self._micro_batches.count
        parts, (applied, _, unreadable) = table[:BINS], table[BINS:]
        if is_first_step:
            self._foreign.update(names[applied.any(1) & ~parts.any((0, 2))])
        changed = self._reader.changed_after_backward(self._engine)
        by_others = np.array([n in self._foreign or self._named[n] in changed for n in names])
        is_judged = ~by_others & ~unreadable.any(1)
        self._observe(Diagnosis.NOT_FROM_AUTOGRAD, [*names[~is_judged]])
        bins = 1 + np.flatnonzero(parts.any((1, 2))).max(initial=0)
        parts, applied = parts[:bins, is_judged], applied[is_judged]
        spacing = self._reader.coarsest_spacing(self._engine)
        wrong = step_sum.wrong_rows(parts, applied, count + replicas, spacing)
        if wrong.any():
            shares = ", ".join(
                f"{each:g}" for each in step_sum.shares(parts[:, wrong], applied[wrong])
            )
            self._observe(Diagnosis.NOT_THE_SUM, [*names[is_judged][wrong]], shares)

    def _judge_over_tp(self) -> None:
        if (group := self._reader.tp_group(self._engine)) is None:
            return
        gradients = self._samples[1]
        spread = _spread(gradients, group)
        with self._catching_errors():
            are_apart = (spread.norm(dim=1) > _APART_OVER_TP * gradients.norm(dim=1)).tolist()
            rows = zip(self._named.items(), are_apart, strict=True)
            names = [
                name for (name, each), apart in rows if apart and not self._reader.is_shard(each)
            ]
            if math.isfinite(self._norm):
                self._observe(Diagnosis.GRADIENTS_DIFFER, names, "TP ranks")

    @torch.no_grad()
    def judge_norm(self) -> list[Observation]:
        """After the update."""
        engine, threshold = self._engine, self._reader.clipping_threshold(self._engine)
        if not threshold > 0 or not self._norm > 0 or not math.isfinite(self._norm):
            return []
        with self._catching_errors():
            used, true = self._reader.clipping_norm(engine, self._scale), self._norm
            before, after = [*map(float, self._around_clipping), 0.0, 0.0][:2]
            if used is None and after:  # it reports none, but the gradients were scaled in place
                used, true = threshold * before / after, max(true, threshold)
            if used is not None and abs(used / true - 1) > _NORM_TOLERANCE:
                ratio = f"{used / true:.2f}"
                self._observed.append(Observation(Diagnosis.OTHER_NORM.name, detail=ratio))
        return self._observed


def _spread(values: Tensor, group: Any) -> Tensor:
    """The greatest of each element over the group, less the least."""
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group)
    return extremes.sum(0)

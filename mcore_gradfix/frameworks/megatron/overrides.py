"""`apply(sync=...)`: the user's own word on how parameters are reduced over TP."""

import weakref
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ...patching import agreement
from ...patching.context import Context
from ...patching.declaration import Hook
from . import sync
from .models import REDUCTION, REDUCTION_MODULE, are_whole_chunks, service, unwrapped
from .sharding import placed_parameters
from .summing import megatron_sums_without_sp, sum_over_tp
from .sync import Sync

_CHANGES = {Sync.SUM: "summed", Sync.AVERAGE: "averaged", Sync.NONE: "not reduced"}


class Overrides:
    def __init__(self) -> None:
        self._pinned: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._matched: set[str] = set()
        self._checked: object = None
        self.patch = service(
            "sync",
            hooks=(Hook(REDUCTION_MODULE, REDUCTION, self._on_reduce),),
            fix_model=self._pin,
        )

    def release(self, model: Any) -> None:
        """Put the tags back, so that patches see the model as built and an old rule lapses.

        `None` stands for every model.
        """
        for each in [*self._pinned] if model is None else [model]:
            for parameter in self._pinned.pop(each, {}).values():
                sync.unpin(parameter)

    def _pin(self, context: Context, model: Any) -> None:
        from megatron.core.utils import get_model_config

        matches = list(self._matches(context, model))  # all are checked before any is changed
        self._pinned[model] = {name: parameter for name, parameter, _ in matches}
        for _, parameter, policy in matches:
            sync.pin(parameter, policy)
        for policy, change in _CHANGES.items():
            chosen = [parameter for _, parameter, each in matches if each is policy]
            if chosen and get_model_config(model).tensor_model_parallel_size > 1:
                context.changed_in(model, f"{change} over TP, as asked", chosen)

    def _matches(self, context: Context, model: Any) -> Iterator[tuple[str, Any, Sync]]:
        from megatron.core.utils import get_model_config

        config = get_model_config(model)
        experts_differ = config.expert_model_parallel_size * config.expert_tensor_parallel_size > 1
        for name, parameter, _, is_shard, in_experts in placed_parameters(unwrapped(model)):
            rules = [rule for rule in context.options.sync if fnmatchcase(name, rule[0])]
            if not rules:
                continue
            self._matched.update(pattern for pattern, _ in rules)
            pattern, policy = rules[-1][0], Sync(rules[-1][1])
            if config.tensor_model_parallel_size > 1:
                if policy is not Sync.NONE and (is_shard or (in_experts and experts_differ)):
                    raise ValueError(
                        f"the sync pattern {pattern!r} matches {name!r}, which is a shard: "
                        "reducing it would mix the gradients of different weights"
                    )
                if policy is Sync.NONE and sync.is_summed_by_name(name, config):
                    raise ValueError(
                        f"the sync pattern {pattern!r} matches {name!r}, which Megatron sums "
                        "because of its name; for a complete gradient, use 'average'"
                    )
            yield name, parameter, policy

    def _on_reduce(
        self,
        context: Context,
        wrapped: Any,
        model: list[Any],
        config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        wrapped(model, config, *args, **kwargs)
        if not are_whole_chunks(model):
            return
        if self._checked != context.options.sync:
            self._require_matches(context, model[0], config)
            self._checked = context.options.sync
        if config.sequence_parallel or (has_summed := megatron_sums_without_sp()):
            return
        left_out = {chunk: self._summed_only_under_sp(chunk, config) for chunk in model}
        if has_summed is not None:
            sum_over_tp(wrapped, left_out, config, *args, **kwargs)
        elif any(left_out.values()):
            context.warn(f"cannot tell whether {REDUCTION} sums over TP with SP off")

    def _summed_only_under_sp(self, chunk: Any, config: Any) -> list[Any]:
        return [
            parameter
            for name, parameter in self._pinned.get(chunk, {}).items()
            if sync.sync_of(parameter, sequence_parallel=True) is Sync.SUM
            and not sync.is_summed_by_name(name, config)
        ]

    def _require_matches(self, context: Context, chunk: Any, config: Any) -> None:
        """Only now are all the chunks built. A pattern may match on another stage alone."""
        from megatron.core import parallel_state
        from torch.distributed import get_process_group_ranks

        from ...patching.exchange import union

        matched, stages = self._matched, getattr(chunk, "pp_group", None)
        if config.pipeline_model_parallel_size > 1:
            if not hasattr(stages, "size"):  # FSDP's wrappers do not keep it
                stages = parallel_state.get_pipeline_model_parallel_group()
            if refusal := agreement.roll_call(get_process_group_ranks(stages), "sync"):
                why = f"patterns cannot be checked against other stages: {refusal.why}"
                context.warn(why, may_raise=refusal.ranks_differ)
                return
            matched = {pattern for (pattern,) in union([stages], zip(matched))}
        if unmatched := [pattern for pattern, _ in context.options.sync if pattern not in matched]:
            last = [name for name, _ in unwrapped(chunk).named_parameters()][-1:]
            raise ValueError(
                f"no parameter matches the sync pattern {', '.join(map(repr, unmatched))}. "
                f"A pattern must match a whole name{f', such as {last[0]!r}' if last else ''}"
            )

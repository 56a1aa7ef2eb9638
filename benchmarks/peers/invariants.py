"""TrainCheck: infer invariants from a sound run of a job, and check a case's trace against them.

We call its sampler and its engines from Python, because neither other tracker of
`traincheck-collect` finishes a step on Megatron: `proxy` raises a `TypeError` in `apply_module`,
and `subclass` an `AttributeError` in the rotary embedding. Its relations on API calls, which might
find more, are not run. The comments below say how we help it.

It names one tensor for each broken invariant, so a false alarm may hide a find, as for
`gdn_out_norm_sum` and `lora_tp_sync`. A find of packed padding that names only the embedding may be
chance. Its preconditions include Megatron's tags, so an invariant may not apply where the fault is
a wrong tag. Its hash covers only a tensor's first row.
"""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from mcore_gradfix.cpu import run_ranks

_TIMEOUT = 300
# Each of these would become a precondition that switches an invariant off where it is needed.
_MISLEADING = (
    "attributes.main_grad",  # it keeps `grad` out of preconditions, but not Megatron's name for it
    "attributes._TRAINCHECK_",  # addresses, which forked ranks can share
    "attributes.mcore_gradfix",  # what a patch notes on a parameter
)


@contextlib.contextmanager
def sampling(model: Any, folder: Path) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Yields a function that takes a step and then samples, as its consistency relation needs.

    Its collector would hook a `torch.optim` optimizer, which Megatron's is not.
    """
    folder.mkdir(exist_ok=True)
    os.environ["TRAINCHECK_OUTPUT_DIR"] = str(folder)
    instrumentor = importlib.import_module("traincheck.instrumentor")
    instrumentor.META_VARS.update(  # for its preconditions, which say who is whose replica
        stage="init",
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        ep_rank=parallel_state.get_expert_model_parallel_rank(),
        dp_rank=parallel_state.get_data_parallel_rank(with_context_parallel=True),
    )
    sampler = instrumentor.VarSampler(model, "model")

    def sampled(step: Callable[[], Any]) -> Any:
        importlib.import_module("traincheck.instrumentor.control").start_step()
        result = step()
        sampler.dump_sample()
        return result

    yield sampled
    _flush()


def _flush() -> None:
    """It finishes its files when the main thread ends, which a forked rank's never does."""
    dumper = importlib.import_module("traincheck.instrumentor.dumper")
    dumper.THREAD_DATA.var_trace_buffer._flush()
    dumper.stop_event.set()
    for thread in threading.enumerate():
        if getattr(thread, "_target", None) is dumper.trace_dumper:
            thread.join()


def learn(trace: Path) -> list[Any]:
    """In a process of its own, for the timeout."""
    return run_ranks(lambda: _infer(_read(trace)), 1, timeout=_TIMEOUT)[0]


def violations(invariants: list[Any], trace: Path) -> list[str]:
    return run_ranks(lambda: _violations(invariants, _read(trace)), 1, timeout=_TIMEOUT)[0]


def _read(folder: Path) -> Any:
    _, read = importlib.import_module("traincheck.trace").select_trace_implementation("pandas")
    trace = read([str(file) for file in folder.glob("trace_*")])
    events = trace.events.drop(columns=[c for c in trace.events if c.startswith(_MISLEADING)])
    # It pairs values by the clock. Ranks that wait for a core would be held against the next step.
    trace.events = events.assign(time=events.groupby("meta_vars.step")["time"].transform("min"))
    return trace


def _infer(trace: Any) -> list[Any]:
    engine = importlib.import_module("traincheck.infer_engine")
    others = [each for each in engine.relation_pool if each.__name__ != "ConsistencyRelation"]
    invariants, _ = engine.InferEngine([trace], others).infer_multi_trace()
    if not invariants:
        raise RuntimeError("TrainCheck inferred no invariant, so it could not raise an alarm")
    return [*invariants]


def _violations(invariants: list[Any], trace: Any) -> list[str]:
    results = importlib.import_module("traincheck.checker").check_engine(trace, invariants, True)
    return sorted(
        f"{each.invariant.params[0].attr_name} of {each.trace[0]['var_name']}"
        for each in results
        if not each.check_passed
    )

"""TrainCheck: infer invariants from a sound run of a job, and check a case's trace against them."""

import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mcore_gradfix.compare.step import Step
from mcore_gradfix.cpu import run_ranks

from . import jobs, traces
from .cases import Case, Setup
from .outcome import Outcome, timed

T = TypeVar("T")

# Each of these would become a precondition that switches an invariant off where it is needed.
_MISLEADING = (
    "attributes.main_grad",  # it keeps `grad` out of preconditions, but not Megatron's name for it
    "attributes._TRAINCHECK_",  # addresses, which forked ranks can share
    "attributes.mcore_gradfix",  # what a patch notes on a parameter
)


@dataclass(frozen=True)
class Learned:
    invariants: list[Any]
    cpu_seconds: float
    """Of sampling the sound run and of inference."""


@functools.cache
def learn(setup: Setup) -> Learned:
    """From the same job with every patch. Its weights are others, so no case has the same trace."""
    one_rank = jobs.reference(setup)
    weights = {n: w.flip(0) if w.is_floating_point() else w for n, w in one_rank.weights.items()}
    return Learned(*_on_trace(Case(setup), dataclasses.replace(one_rank, weights=weights), _infer))


def run_traincheck(case: Case) -> Outcome:
    violations = functools.partial(_violations, learn(case.setup).invariants)
    return Outcome(*_on_trace(case, jobs.reference(case.setup), violations))


def _on_trace(case: Case, one_rank: Step, analyse: Callable[[Any], T]) -> tuple[T, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "trace")
        sampling = traces.collect(case, one_rank, folder)
        # In a process of its own, for the timeout.
        ((result, analysis),) = run_ranks(
            lambda: timed(lambda: analyse(_read(folder))), 1, timeout=jobs.TIMEOUT
        )
    return result, sampling + analysis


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

"""Record a case with TrainCheck's sampler, the tracker that it picks for its consistency relation.

Its collector would start a new interpreter for each job and hook a `torch.optim` optimizer, which
Megatron's is not. So the sampler is called here, after each step.
"""

import importlib
import os
import threading
from pathlib import Path

import torch
from megatron.core import parallel_state

from mcore_gradfix.compare.step import Step
from mcore_gradfix.harness.trainer import Trainer

from . import jobs
from .cases import Case
from .outcome import timed


def collect(case: Case, one_rank: Step, folder: Path) -> float:
    """Train from `one_rank`'s weights with a trace in `folder`. Returns the sampling's CPU time."""
    folder.mkdir()
    return sum(jobs.on_each_rank(case, one_rank, lambda trainer: _on_a_rank(trainer, folder)))


def _on_a_rank(trainer: Trainer, folder: Path) -> float:
    os.environ["TRAINCHECK_OUTPUT_DIR"] = str(folder)
    instrumentor = importlib.import_module("traincheck.instrumentor")
    control = importlib.import_module("traincheck.instrumentor.control")
    instrumentor.META_VARS.update(  # for its preconditions, which say who is whose replica
        stage="init",
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        ep_rank=parallel_state.get_expert_model_parallel_rank(),
        dp_rank=parallel_state.get_data_parallel_rank(with_context_parallel=True),
    )
    sampler, seconds = timed(lambda: instrumentor.VarSampler(trainer.model, "model"))
    for _ in range(jobs.STEPS):
        control.start_step()
        trainer.step()
        with torch._C.DisableTorchFunction():  # the CPU stack's redirection would slow it down
            seconds += timed(sampler.dump_sample)[1]
    _flush()
    return seconds


def _flush() -> None:
    """It finishes its files when the main thread ends, which a forked rank's never does."""
    dumper = importlib.import_module("traincheck.instrumentor.dumper")
    dumper.THREAD_DATA.var_trace_buffer._flush()
    dumper.stop_event.set()
    for thread in threading.enumerate():
        if getattr(thread, "_target", None) is dumper.trace_dumper:
            thread.join()

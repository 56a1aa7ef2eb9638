"""The gradient norm over 100 steps of Ulysses: ZeRO-1, ZeRO-0, and ZeRO-0 with the patch."""

import stacks
from benchmarks import results
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu.deepspeed import preload_deepspeed
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.steps import step_of

from .saved import ULYSSES_STACK, ULYSSES_STEPS

SP, STEPS, LR = 4, 100, 0.05


def norms(zero: int, patched: bool) -> list[float]:
    from mcore_gradfix.rigs.ulysses import UlyssesJob, step_and_measure

    def work() -> list[float]:
        job = UlyssesJob(SP, zero=zero)
        engine, found = job.engine(LR), []
        for step in range(STEPS):
            job.backward(engine, step)
            found.append(step_of(step_and_measure(engine, LR)).grad_norm)
        return found

    return run_patched(work, SP, {"strict": True} if patched else None, timeout=600)[0]


def main() -> None:
    stacks.require(stacks.pinned_in(ULYSSES_STACK))
    preload_deepspeed()
    curves = {"reference": norms(1, False), "off": norms(0, False), "on": norms(0, True)}
    results.save(ULYSSES_STEPS, {"tolerance": TOLERANCE, **curves}, ("torch", "deepspeed"))


if __name__ == "__main__":
    main()

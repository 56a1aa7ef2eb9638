"""The gradient norm over 100 steps of Ulysses at SP=4: ZeRO-1, ZeRO-0 and patched ZeRO-0.

The fault is in DeepSpeed through 0.14.2, which `make bench` puts on the path.
"""

from importlib.metadata import version

import torch

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.cpu.deepspeed import preload_deepspeed

preload_deepspeed()

from rigs.ulysses import UlyssesJob, step_and_measure  # noqa: E402

SP, STEPS, LR = 4, 100, 0.05
SHOWN = (1, 2, 3, 4, 5, 50, STEPS)


def norms(zero: int, patched: bool) -> torch.Tensor:
    def work() -> list[float]:
        if patched:
            mcore_gradfix.apply(strict=True)
        job = UlyssesJob(SP, zero=zero)
        engine, found = job.engine(LR), []
        for step in range(STEPS):
            job.backward(engine, step)
            grads = step_and_measure(engine, LR).values()
            found.append(float(torch.cat([grad.flatten() for grad in grads]).norm()))
        return found

    return torch.tensor(run_ranks(work, SP, timeout=600)[0])


def main() -> None:
    runs = {
        "ZeRO-1": norms(1, patched=False),
        "ZeRO-0": norms(0, patched=False),
        "ZeRO-0, patched": norms(0, patched=True),
    }
    print(f"\nGradient norm at SP={SP}, DeepSpeed {version('deepspeed')}")
    print(f"{'step':<16}", *(f"{step:>7}" for step in SHOWN), "  over ZeRO-1, all steps")
    for name, found in runs.items():
        low, high = (found / runs["ZeRO-1"]).aminmax()
        cells = (f"{found[step - 1]:7.3f}" for step in SHOWN)
        print(f"{name:<16}", *cells, f"  {low:.4f} to {high:.4f}")


if __name__ == "__main__":
    main()

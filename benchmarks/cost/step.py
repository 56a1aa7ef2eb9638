"""The time, peak memory and collectives of real Megatron steps, patched over unpatched.

A step is one micro-batch and the distributed optimizer's update, in fp32, with sequence parallelism
wherever there is TP. The CPU stack slows both sides of the ratio. `comparison` has the timing.
"""

import functools

from benchmarks.results import save
from mcore_gradfix import cpu, harness

from .comparison import MOST_ROUNDS, compare
from .options import repeats

LAYERS = (2, 20)


def main() -> None:
    rounds = repeats(__doc__, usual=MOST_ROUNDS, quick=6)
    cpu.preload(*harness.STACK)
    from .jobs import CASES

    rows = []
    for name, case in CASES.items():
        # The deeper model is only counted: as many rounds of it would take an hour.
        for layers, times in zip(LAYERS, (rounds, 0), strict=True):
            print(f"{name}: {layers} layers", flush=True)
            found = compare(functools.partial(case.build, layers), times)
            rows.append({"job": name, "layers": layers, **found})
    save("cost/step", rows)


if __name__ == "__main__":
    main()

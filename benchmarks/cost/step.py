"""The time, peak memory and collectives of real Megatron steps, patched over unpatched."""

import functools

from benchmarks.results import save
from mcore_gradfix import cpu, harness

from .options import repeats

LAYERS = (2, 20)


def main() -> None:
    rounds = repeats(__doc__, usual=12, quick=2)
    cpu.preload(*harness.STACK)
    from .comparison import compare
    from .jobs import CASES

    rows = []
    for name, case in CASES.items():
        # A short step is noisier, and cheap to repeat.
        for layers, times in zip(LAYERS, (3 * rounds, rounds), strict=True):
            print(f"{name}: {layers} layers", flush=True)
            found = compare(functools.partial(case.build, layers), times)
            rows.append({"job": name, "layers": layers, **found})
    save("cost/step", rows)


if __name__ == "__main__":
    main()

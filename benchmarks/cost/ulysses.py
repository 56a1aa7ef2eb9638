"""A step of DeepSpeed Ulysses with ZeRO-0, patched over unpatched. It needs DeepSpeed 0.14.2."""

import functools

from benchmarks.results import save
from mcore_gradfix.cpu.deepspeed import preload_deepspeed

from .comparison import MOST_ROUNDS, compare
from .options import repeats
from .turns import RANKS, Step

LAYERS = (2, 20)


def build(layers: int) -> Step:
    from torch import nn

    from mcore_gradfix.rigs.ulysses import SequenceMpu, UlyssesJob

    job, mpu = UlyssesJob(sp=RANKS), SequenceMpu(RANKS)
    model = job.model(mpu)
    width = model.head.in_features
    deeper = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)), model.head)
    model.register_module("head", deeper)
    engine = job.engine(0.01, mpu, model)

    def step() -> None:
        job.backward(engine, 0)
        engine.step()

    return step


def main() -> None:
    rounds = repeats(__doc__, usual=MOST_ROUNDS, quick=6)
    preload_deepspeed()
    rows = [
        {"job": "DeepSpeed Ulysses, ZeRO-0, SP=2", "layers": layers}
        | compare(functools.partial(build, layers), rounds)
        for layers in LAYERS
    ]
    if not all(row["patches"] for row in rows):
        raise RuntimeError("no patch acted, so this DeepSpeed does not have the fault")
    save("cost/ulysses", rows, ("torch", "deepspeed"))


if __name__ == "__main__":
    main()

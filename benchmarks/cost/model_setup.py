"""The patches' one-off work on a model, as a share of building it and taking its first step.

Both are CPU time in the same process. Ours is the time in all our hooks, less that in the
functions which they wrap.
"""

import dataclasses
import functools
import logging
import time
from typing import Any
from unittest import mock

import mcore_gradfix
from benchmarks.results import save, spread
from mcore_gradfix import cpu, harness
from mcore_gradfix.patching import Context, Hook, installation
from mcore_gradfix.patching.wrapping import Wrapping

from .options import repeats

JOB = "Gated delta net with LoRA, TP=2"
LAYERS = (6, 60)


class HookClock:
    def __init__(self) -> None:
        self.seconds = 0.0

    def _counting(self, function: Any, sign: int) -> Any:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.thread_time() - start)
            return result

        return counted

    def wrapping(self, hook: Hook, context: Context, acts: Any) -> Wrapping:
        # Hooks remember what they learn about a wrapped function, so it must stay the same one.
        uncounted = functools.cache(functools.partial(self._counting, sign=-1))

        def wrapper(context: Context, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
            return hook.wrapper(context, uncounted(wrapped), *args, **kwargs)

        counted = dataclasses.replace(hook, wrapper=self._counting(wrapper, 1))
        return Wrapping(counted, context, self._counting(acts, 1))


def measure(layers: int) -> dict[str, float]:
    from .jobs import CASES

    clock = HookClock()
    with mock.patch.object(installation, "Wrapping", clock.wrapping):
        mcore_gradfix.apply(strict=True)
        start = time.thread_time()
        trainer = CASES[JOB].trainer(layers)
        trainer.train()
    rest = time.thread_time() - start - clock.seconds
    if not any(found.changes for found in mcore_gradfix.status().values()):
        raise RuntimeError("no patch changed the model, so nothing was measured")
    tensors = len([*trainer.model.parameters()])
    return {"tensors": tensors, "seconds": clock.seconds, "share": clock.seconds / rest}


def main() -> None:
    count = repeats(__doc__, usual=5, quick=2)
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    cpu.preload(*harness.STACK)
    from .jobs import CASES

    rows = []
    for layers in LAYERS:
        work, ranks = functools.partial(measure, layers), CASES[JOB].layout.world_size
        runs = [cpu.run_ranks(work, ranks, timeout=300)[0] for _ in range(count)]
        found = {name: spread(run[name] for run in runs) for name in ("seconds", "share")}
        rows.append({"layers": layers, "tensors": runs[0]["tensors"], **found})
    save("cost/model_setup", {"job": JOB, "repeats": count, "rows": rows})


if __name__ == "__main__":
    main()

"""A user's script: run outside the checkout, against whichever install is on the path."""

import json

import mcore_gradfix
from mcore_gradfix import cpu, harness
from mcore_gradfix.rigs.models import ALL_MODELS

mcore_gradfix.apply(strict=True)
cpu.preload(*harness.STACK)

from mcore_gradfix.harness import jobs, layout  # noqa: E402

case = (ALL_MODELS["plain PLE"].job(), layout.Layout(tp=2, sp=True, ep=2))
found = {
    "file": mcore_gradfix.__file__,
    "patched": len(jobs.run_on_layout(*case, lambda: None).wrong),
    "reverted": len(jobs.run_on_layout(*case, mcore_gradfix.revert).wrong),
}
print(json.dumps(found))

"""A user's script: run outside the checkout, against whichever install is on the path."""

import json

import mcore_gradfix
from mcore_gradfix import check, cpu

mcore_gradfix.apply(strict=True)
cpu.preload(*check.STACK)

from mcore_gradfix.harness import jobs, language_model, layout  # noqa: E402
from rigs import tiny  # noqa: E402

job = language_model.language_model_job(tiny.tiny_config("qwen4_exp"))
case = (job, layout.Layout(tp=2, sp=True, ep=2))
found = {
    "file": mcore_gradfix.__file__,
    "patched": len(jobs.run_on_layout(*case, lambda: None).wrong),
    "reverted": len(jobs.run_on_layout(*case, mcore_gradfix.revert).wrong),
}
print(json.dumps(found))

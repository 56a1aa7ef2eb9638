"""A user's script: run outside the checkout, against whichever install is on the path."""

import json

import mcore_gradfix
from mcore_gradfix import check, cpu

mcore_gradfix.apply(strict=True)
cpu.preload(*check.STACK)

from mcore_gradfix.check import language_model, layout  # noqa: E402
from rigs import compare, tiny  # noqa: E402

job = language_model.language_model_job(tiny.tiny_config("qwen4_exp"))
case = (job, layout.Layout(tp=2, sp=True, ep=2), compare.run_on_one_rank(job))
found = {
    "file": mcore_gradfix.__file__,
    "patched": len(compare.run_on_layout(*case).wrong_grads),
    "reverted": len(compare.run_on_layout(*case, first=mcore_gradfix.revert).wrong_grads),
}
print(json.dumps(found))

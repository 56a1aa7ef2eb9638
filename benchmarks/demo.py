"""A tiny Qwen4-Exp on two CPU ranks, unpatched and patched, against one rank.

Exits with 1 if a patched loss, gradient or gradient norm is off.
"""

import re
import sys
from importlib.metadata import version

from mcore_gradfix import cpu, harness
from mcore_gradfix.compare.comparison import Comparison
from mcore_gradfix.compare.difference import TOLERANCE, Difference
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.models import ALL_MODELS

LAYOUT = Layout(tp=2, sp=True, ep=2)
NOISE_IN_NAMES = re.compile(r"^.*decoder\.|\.default|\.weight$")


def cell(found: Difference) -> str:
    return f"{found.ratio:9.3f} {'!' if found.is_off else ' '}"


def table(title: str, before: Comparison, after: Comparison) -> str:
    off = [name for name in before.grads if name in before.wrong_grads | after.wrong_grads]
    rows = [
        *((NOISE_IN_NAMES.sub("", name), before.grads[name], after.grads[name]) for name in off),
        ("loss", before.loss, after.loss),
        ("gradient norm, as the optimizer reports it", before.grad_norm, after.grad_norm),
    ]
    counts = f"{len(before.wrong_grads):9}  {len(after.wrong_grads):9}"
    return "\n".join(
        (
            f"{title:<66}unpatched    patched",
            *(f"  {label:<64}{cell(old)}{cell(new)}".rstrip() for label, old, new in rows),
            f"  {f'gradients that are off, of {len(before.grads)}':<64}{counts}",
        )
    )


def main() -> int:
    cpu.preload(*harness.STACK)
    from mcore_gradfix.harness.jobs import run_on_layout

    versions = (f"{name} {version(name)}" for name in ("megatron-core", "mcore-bridge", "peft"))
    print(f"Tiny Qwen4-Exp at {LAYOUT} on CPU ranks: {', '.join(versions)}.")
    print(f"Ratios to one rank, on the worst rank. '!' marks an error above {TOLERANCE:g}.")
    patched = []
    for title, lora in (("Full fine-tuning", False), ("LoRA on all linear layers", True)):
        print(flush=True)
        job = ALL_MODELS["plain PLE"].job(lora)
        before = run_on_layout(job, LAYOUT).comparison
        patched.append(run_on_layout(job, LAYOUT, patches={}).comparison)
        print(table(title, before, patched[-1]))

    if any(run.loss.is_off or run.grad_norm.is_off or run.wrong_grads for run in patched):
        print("\nFAILED: a patched loss, gradient or norm differs from one rank's.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

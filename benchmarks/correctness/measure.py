"""Run one suite on the stack that is on the path, and save its figures.

The one-rank reference is unpatched, except for `peft_megatron_lora`. For a fault in loading or
updating weights, logits or weights are compared in place of gradients.
"""

import argparse
import math
from dataclasses import asdict, replace
from typing import Any

import stacks
from benchmarks import results
from mcore_gradfix.compare.difference import TOLERANCE, Difference, badness
from mcore_gradfix.harness.output import silence
from mcore_gradfix.harness.runs import Patches
from mcore_gradfix.rigs.cases import Case, Crash, WholeModel
from mcore_gradfix.rigs.catalogue import cases_of
from mcore_gradfix.rigs.catalogue.common import TP_SIZES
from mcore_gradfix.rigs.runner import ALL_ON, all_but, outcome
from mcore_gradfix.rigs.suites import SUITES, Suite

from .saved import MEASURED, result_name, results_of

_ALWAYS = ("torch", "megatron-core", "transformer-engine", "peft")


def off_and_on(case: Case) -> dict[str, Any]:
    return {"off": _figures(case, all_but(case.patch)), "on": _figures(case, ALL_ON)}


def _figures(case: Case, patches: Patches) -> dict[str, Any]:
    """Each quantity on the rank where it is furthest from the reference."""
    with silence(errors_too=True):
        run = outcome(case, patches)
    if isinstance(run, Crash):
        return {"crash": run.error}
    found = run.comparison
    worst = max(found.grads, key=lambda name: badness(found.grads[name]))
    return {
        "gradient": _for_json(found.grads[worst]),
        "norm": _for_json(found.grad_norm),
        **({"loss": _for_json(found.loss)} if isinstance(case.rig, WholeModel) else {}),
        "worst": worst,
        "wrong": len(found.wrong_grads),
        "of": len(found.grads),
    }


def _for_json(found: Difference) -> dict[str, float | str]:
    """JSON has no number for NaN or infinity."""
    return {key: x if math.isfinite(x) else str(x) for key, x in asdict(found).items()}


def _packages(suite: Suite) -> list[str]:
    if not suite.is_on_megatron:
        return ["torch", *suite.packages]
    builds_from = ["transformers"] if "mcore-bridge" in suite.packages else []
    return [*dict.fromkeys((*_ALWAYS, *suite.packages, *builds_from))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[suite.name for suite in MEASURED])
    parser.add_argument("stack")
    parser.add_argument("--new", action="store_true", help="keep the figures that are saved")
    parser.add_argument("--patch", help="measure only this patch's cases")
    arguments = parser.parse_args()
    suite, stack = SUITES[arguments.suite], arguments.stack

    stacks.require(stacks.pinned_in(stack))
    saved = results_of(suite).get(stack) if arguments.new else None
    cases: dict[str, Any] = saved.figures["cases"] if saved else {}
    growth: dict[str, Any] = saved.figures["growth"] if saved else {}
    chosen = [case for case in cases_of(suite) if arguments.patch in (None, case.patch)]
    for case in [case for case in chosen if case.name not in cases]:
        cases[case.name] = off_and_on(case)
        if case.grows and stack == stacks.BASE:
            growth[case.name] = {
                tp: off_and_on(replace(case, layout=replace(case.layout, tp=tp))) for tp in TP_SIZES
            }
    figures = {"tolerance": TOLERANCE, "cases": cases, "growth": growth}
    results.save(result_name(suite, stack), figures, _packages(suite))


if __name__ == "__main__":
    main()

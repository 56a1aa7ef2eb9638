"""Run one suite on the stack that is on the path, and save its figures."""

import argparse
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

from benchmarks import results
from mcore_gradfix import cpu
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu.deepspeed import preload_deepspeed
from mcore_gradfix.harness.output import silence
from mcore_gradfix.patches import discover
from rigs import python311, stacks

from .catalogue import SUITES, TP_SIZES, Case, Suite
from .measured import Measured, Patches

_ALWAYS = ("torch", "megatron-core", "transformer-engine", "peft")
_OPT_IN = {patch.name for patch in discover() if patch.opt_in}


def off_and_on(case: Case, run: Callable[[Patches], Measured]) -> dict[str, Any]:
    """Every other patch is on in both runs, so what differs is this one's doing."""
    off = {"skip": case.patch, "enable": _OPT_IN - {case.patch}}
    return {"off": _figures(case, run, off), "on": _figures(case, run, {"enable": _OPT_IN})}


def _figures(case: Case, run: Callable[[Patches], Measured], patches: Patches) -> dict[str, Any]:
    try:
        with silence(errors_too=True):
            return run(patches).figures()
    except cpu.RankError as error:
        if case.crash and (expected := re.search(case.crash, str(error))):
            return {"crash": expected[0]}
        raise


def load(suite: Suite) -> Any:
    """Import its frameworks, and then its cases."""
    python311.backfill()
    if suite.preload:
        cpu.preload(*suite.preload)
    else:
        preload_deepspeed()
    return importlib.import_module(f"{__package__}.suites.{suite.name}")


def _packages(suite: Suite) -> list[str]:
    if not suite.preload:
        return ["torch", *suite.packages]
    builds_from = ["transformers"] if "mcore-bridge" in suite.packages else []
    return [*dict.fromkeys((*_ALWAYS, *suite.packages, *builds_from))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("stack")
    arguments = parser.parse_args()
    suite, stack = SUITES[arguments.suite], arguments.stack

    layers = map(stacks.pinned_in, stack.split("+"))
    stacks.require({package: version for pins in layers for package, version in pins.items()})
    module, cases, growth = load(suite), {}, {}
    for case in suite.cases:
        run = getattr(module, case.name)
        cases[case.name] = off_and_on(case, run)
        if case.grows and stack == stacks.BASE:
            growth[case.name] = {
                tp: off_and_on(case, functools.partial(run, tp=tp)) for tp in TP_SIZES
            }
    figures = {"tolerance": TOLERANCE, "cases": cases, "growth": growth}
    results.save(suite.result(stack), figures, _packages(suite))


if __name__ == "__main__":
    main()

"""The one list of cases, as data, with a module for each framework.

A row gives a patch its regression tests, its contract tests, its line in the correctness benchmark
and its entries in the docs. `cases.py` explains the fields. Reading it imports no framework.
"""

from ..cases import Case
from ..suites import Suite
from . import (
    deepspeed,
    mcore_bridge,
    megatron_bridge,
    megatron_core,
    ms_swift,
    transformers,
    verl,
    xtuner,
)

_MODULES = (
    megatron_core,
    mcore_bridge,
    megatron_bridge,
    ms_swift,
    verl,
    deepspeed,
    transformers,
    xtuner,
)
CASES: tuple[Case, ...] = tuple(case for module in _MODULES for case in module.CASES)


def cases_of(*suites: Suite) -> list[Case]:
    return [case for case in CASES if case.suite in suites]


def first_case(patch: str) -> Case:
    for case in CASES:
        if case.patch == patch:
            return case
    raise LookupError(f"{patch} has no row in rigs/catalogue/")

"""In a new interpreter: apply, import the frameworks, and run a module's contract cases."""

import json
import sys

import mcore_gradfix
from mcore_gradfix.patches import discover

if __name__ == "__main__":
    module, suite, stack = sys.argv[1:]
    before = mcore_gradfix.apply(enable=[patch.name for patch in discover() if patch.opt_in])
    assert "torch" not in sys.modules

    from benchmarks.correctness import catalogue, measure

    if suite in catalogue.SUITES:
        measure.load(catalogue.SUITES[suite])
    from .contract import ALL_ON, contracts_in

    mcore_gradfix.apply = lambda **_: None
    found = {
        cls.patch: [before[cls.patch].state, cls().is_right(ALL_ON)]
        for cls in contracts_in(module)
        if (cls.suite, cls.stack) == (suite, stack)
    }
    print(json.dumps(found))

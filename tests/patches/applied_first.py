"""In a new interpreter: apply, import the frameworks, and run the first row of these patches."""

import json
import sys

import mcore_gradfix
from mcore_gradfix.patches import discover

if __name__ == "__main__":
    before = mcore_gradfix.apply(enable=[patch.name for patch in discover() if patch.opt_in])
    from rigs.catalogue import first_case

    assert "torch" not in sys.modules
    cases = [first_case(patch) for patch in sys.argv[1:]]
    cases[0].suite.load()

    from rigs.runner import outcome

    from .rows import is_handled

    found = {
        c.patch: [before[c.patch].state, is_handled(c, outcome(c, lambda: None))] for c in cases
    }
    print(json.dumps(found))

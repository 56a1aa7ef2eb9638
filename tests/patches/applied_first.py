"""In a new interpreter: apply, import the frameworks, and see that these patches took hold.

With `--rows`, that is shown by running each one's first row.
"""

import json
import sys

import mcore_gradfix
from mcore_gradfix.patches import discover

if __name__ == "__main__":
    before = mcore_gradfix.apply(enable=[patch.name for patch in discover() if patch.opt_in])
    from mcore_gradfix.rigs.catalogue import first_case

    assert "torch" not in sys.modules
    cases = [first_case(patch) for patch in sys.argv[1:] if patch != "--rows"]
    cases[0].suite.load()

    from mcore_gradfix.rigs.runner import outcome

    from .rows import import_targets, is_right

    def took_hold(case):
        if "--rows" in sys.argv or case.prepare:
            return is_right(outcome(case, lambda: None))
        import_targets(case)
        return mcore_gradfix.status()[case.patch].state == "active"

    print(json.dumps({c.patch: [before[c.patch].state, took_hold(c)] for c in cases}))

"""The table of `docs/already-trained.md`, from the catalogue."""

from benchmarks import markdown
from mcore_gradfix.rigs.catalogue import CASES
from mcore_gradfix.rigs.harms import Harm


def table() -> str:
    rows = ((harm.kind, _patches(harm), harm.effect, harm.advice) for harm in Harm)
    return markdown.table(("Kind", "Patches", "What it did", "What to do"), rows)


def _patches(harm: Harm) -> str:
    conditions = {case.patch: case.harms[harm] for case in CASES if harm in case.harms}
    always = ", ".join(f"`{patch}`" for patch, when in conditions.items() if not when)
    return "; ".join((always, *(f"`{patch}` {when}" for patch, when in conditions.items() if when)))

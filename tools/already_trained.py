"""The table of `docs/already-trained.md`, from the patches' declarations."""

from benchmarks import markdown
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import Harm


def table() -> str:
    rows = ((harm.kind, _patches(harm), harm.effect, harm.advice) for harm in Harm)
    return markdown.table(("Kind", "Patches", "What it did", "What to do"), rows)


def _patches(harm: Harm) -> str:
    conditions = {patch.name: patch.harms[harm] for patch in discover() if harm in patch.harms}
    always = ", ".join(f"`{patch}`" for patch, when in conditions.items() if not when)
    return "; ".join((always, *(f"`{patch}` {when}" for patch, when in conditions.items() if when)))

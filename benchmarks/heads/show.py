"""The sweep's saved figures, for the docs. It imports no framework."""

from collections import Counter

from .. import results
from ..markdown import table

NAME = "heads"
LAYOUTS = ("Four micro-batches", "DDP on two ranks, two micro-batches", "TP=2, four micro-batches")
RIGHT, WRONG, STOPS = "right", "wrong", "stops"


def summary() -> str:
    saved = results.load(NAME)
    ran = [each for each in saved.figures.values() if isinstance(each, dict)]
    others = Counter(e.partition(":")[0] for e in saved.figures.values() if isinstance(e, str))

    def row(layout: str) -> tuple[str, ...]:
        pairs = [each[layout] for each in ran if layout in each]
        off, on = (Counter(pair[n].partition(":")[0] for pair in pairs) for n in (0, 1))
        counts = len(pairs), off["fails"], off[WRONG], on[WRONG], on[STOPS]
        return layout, *map(str, counts)

    header = "Layout", "Heads", "Crash unpatched", "Wrong unpatched", "Wrong patched", "Stopped"
    return (
        f"{table(header, map(row, LAYOUTS))}\n\n"
        f"transformers {saved.versions['transformers']} has {len(saved.figures)} pairs of a model "
        f"type and one of these heads. {others['fails']} do not train on one process from a shrunk "
        f"default config, and {others['has no whole batch']} have no right value, since a "
        "sample's output depends on the other samples or on chance."
    )

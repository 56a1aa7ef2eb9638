"""The README's figures, from the saved results."""

from . import markdown
from .correctness import show as correctness
from .cost import show as cost
from .sweep import show as sweep
from .training import show as training
from .verdicts import show as verdicts


def table() -> str:
    sections = {
        "each-faults-case": correctness,
        "model-types": sweep,
        "what-a-fault-does-to-a-run": training,
        "can-diff-be-trusted": verdicts,
        "cost": cost,
    }
    rows = (
        (f"[{what}](docs/benchmarks.md#{section})", figure)
        for section, show in sections.items()
        for what, figure in show.headline()
    )
    return markdown.table(("Measured", "Result"), rows)

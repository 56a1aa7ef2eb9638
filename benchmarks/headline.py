"""The README's figures, from the saved results."""

from . import markdown
from .correctness import show as correctness
from .cost import show as cost
from .sweep import show as sweep
from .training import show as training
from .verdicts import show as verdicts


def table() -> str:
    pages = {"correctness": correctness, "architectures": sweep, "training": training}
    pages |= {"verdicts": verdicts, "cost": cost}
    rows = (
        (f"[{what}](docs/benchmarks/{page}.md)", figure)
        for page, show in pages.items()
        for what, figure in show.headline()
    )
    return markdown.table(("Measured", "Result"), rows)

"""What `diff()` returns: its results, which can be shown as text or as JSON."""

import dataclasses
from typing import Any

from ..compare.output import as_json
from .results import DiffResults
from .text import next_step, render

SCHEMA_VERSION = 1


class Report(DiffResults):
    """Ratios and errors are of B against A."""

    def to_json(self) -> str:
        content = dataclasses.asdict(self) | {"next_step": next_step(self)}
        if self.verdict == "not_judged":
            content["error"] = "; ".join(each.why for each in self.unjudged)
        return document(self.verdict, **content)

    def __str__(self) -> str:
        return render(self)


def document(verdict: str, **content: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **content})

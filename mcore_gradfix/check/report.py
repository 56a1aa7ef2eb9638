"""The results of a check, as its caller gets them."""

import dataclasses
from typing import Any

from ..compare.output import as_json
from .advice import harms, next_step
from .results import Results
from .text import render

SCHEMA_VERSION = 1


class Report(Results):
    @property
    def ok(self) -> bool:
        """Whether all of the job was judged, and the judged run matches."""
        return self.verdict == "matches"

    def __bool__(self) -> bool:
        return self.ok  # or `assert check_model(...)` could never fail

    def assert_ok(self) -> None:
        """Fail a test, with the whole report as the message."""
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        content = dataclasses.asdict(self)
        del content["wording"]
        content |= {"harms": [harm.kind for harm in harms(self)], "next_step": next_step(self)}
        if self.verdict == "not_judged":
            what = "; ".join(each.what for each in self.unjudged)
            content |= {"error": f"the check could not run {what}", "details": ""}
        return document(self.verdict, **content)

    def __str__(self) -> str:
        return render(self)


def document(verdict: str, **content: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **content})

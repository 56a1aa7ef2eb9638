"""A case that is no whole Megatron model, which the other tools' adapters need."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from mcore_gradfix import GuardReport, cpu, guard_report
from mcore_gradfix.harness import accelerator
from mcore_gradfix.rigs.cases import Case
from mcore_gradfix.rigs.runner import ALL_ON, all_but, run_case

Alarms = dict[str, list[str]]
"""What each tool named. A tool that could not watch the job is left out."""


def verdicts(reports: list[GuardReport]) -> list[str]:
    return sorted({finding.verdict.value for report in reports for finding in report.findings})


def under_the_guard(case: Case, is_on: bool) -> Alarms:
    reports: list[GuardReport] = []

    def run_ranks(work: Callable[[], Any], *args: Any, **kwargs: Any) -> list[Any]:
        ranks = cpu.run_ranks(lambda: (work(), guard_report()), *args, **kwargs)
        reports.extend(report for _, report in ranks)
        return [result for result, _ in ranks]

    with mock.patch.object(accelerator, "run_ranks", run_ranks):
        run_case(case, {**(ALL_ON if is_on else all_but(case.patch)), "guard": "warn"})
    return {"guard": verdicts(reports)} if any(report.steps for report in reports) else {}

"""The processes that `make test` and `make matrix` start, and their order."""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import stacks
from mcore_gradfix.rigs.suites import BASE, SUITES, Selection
from stacks.deepspeed_releases import RELEASES

_PACKAGES = {"peft", "transformers", *(name for s in SUITES.values() for name in s.packages)}


@dataclass(frozen=True)
class Task:
    name: str
    stack: str
    arguments: tuple[str, ...]
    """Of the stack's Python."""
    is_partial: bool = False
    """It has only the tests that CI runs."""

    @property
    def label(self) -> str:
        return f"{self.name} (CI's part)" if self.is_partial else self.name

    def with_options(self, *options: str) -> "Task":
        return dataclasses.replace(self, arguments=(*self.arguments, *options))


def paths(patterns: str) -> list[str]:
    """One that matches nothing stays, for pytest to refuse."""
    return [
        str(path.relative_to(stacks.ROOT))
        for pattern in patterns.split()
        for path in sorted(stacks.ROOT.glob(f"tests/{pattern}"))
        or [stacks.ROOT / "tests" / pattern]
    ]


def _rows(with_unmeasured: bool = False) -> Iterator[tuple[Task, Selection]]:
    for suite in SUITES.values():
        for stack, selection in stacks.selections_of(suite).items():
            if selection.tests and (with_unmeasured or not suite.not_measured):
                short = stack.removeprefix(f"{BASE}+")
                pytest = "-m", "pytest", "-q", f"--stack={short}", *paths(selection.tests)
                yield Task(f"{suite.name}@{short}", stack, pytest), selection


def by_name() -> dict[str, Task]:
    return {task.name: task.with_options("--full") for task, _ in _rows(with_unmeasured=True)}


def for_ci() -> list[Task]:
    """The longest first, so that both cores are busy to the end."""
    seconds = {}
    for task, selection in _rows():
        if task.stack in (in_ci := {**selection.whole, **selection.spot}):
            part = task.with_options("--spot") if task.stack in selection.spot else task
            seconds[dataclasses.replace(part, is_partial=True)] = in_ci[task.stack]
    return sorted(seconds, key=lambda task: -seconds[task])


def for_matrix(passed: Collection[str]) -> list[Task]:
    """What has not passed. Of a suite whose part for CI has, only the other tests."""
    rest = {task.name: task for task in for_ci() if task.label in passed}
    tasks = [
        Task(task.name, task.stack, (*rest[task.name].arguments, "--rest"))
        if task.name in rest
        else task.with_options("--full")
        for task, _ in _rows()
    ]
    settings = "-m", "benchmarks.deepspeed", "--no-save"
    releases = (Task(f"settings@deepspeed-{each}", BASE, (*settings, each)) for each in RELEASES)
    return [task for task in (*_most_new_first(tasks), *releases) if task.label not in passed]


def _most_new_first(tasks: list[Task]) -> Iterator[Task]:
    """An interrupted run should have tried as many releases as it could.

    So first come those with the most releases that neither CI nor an earlier one has had, then the
    others that CI leaves out, and then those that it runs only in part.
    """
    in_ci = {task.name: task for task in for_ci()}
    seen = {release for task in in_ci.values() for release in _releases(task)}

    def novelty(task: Task) -> tuple[int, bool, bool]:
        is_spot = task.name in in_ci and "--spot" in in_ci[task.name].arguments
        return len(_releases(task) - seen), task.name not in in_ci, is_spot

    while tasks:
        best = max(tasks, key=novelty)
        tasks = [task for task in tasks if task is not best]
        seen |= _releases(best)
        yield best


def _releases(task: Task) -> set[tuple[str, str]]:
    return {pin for pin in stacks.pinned_in(task.stack).items() if pin[0] in _PACKAGES}

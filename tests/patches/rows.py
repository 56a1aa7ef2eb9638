"""The catalogue's rows as parameters of tests, and the runs that those tests share."""

import functools
import importlib

import pytest

import stacks
from mcore_gradfix import apply, status
from mcore_gradfix.patches import discover
from mcore_gradfix.rigs.cases import Crash, WholeModel
from mcore_gradfix.rigs.catalogue import cases_of, first_case
from mcore_gradfix.rigs.runner import ALL_ON, all_but, new_folder, outcome
from mcore_gradfix.rigs.suites import CORE, DEEPSPEED
from stacks import BASE
from tests.examining import forget_examinations

PATCHES = {patch.name: patch for patch in discover()}


class Rows:
    """A test gets its rows, each on the right stack, by the name of its argument.

    `case`: each row. `first`: each patch's first. Both on their faulty stack.
    `whole_model`: as `case`, where the rig is a whole model.
    `cold`: as `first`, for a test that imports the stack anew. `make test` has two suites'.
    `fixed`: each first row and each that names a fixed stack, where the fix is.
    `make test` has those whose fix is released.
    `on_stack`: the rows of a patch, on each stack. `make test` has those that a row names.
    """

    suites = ()

    def pytest_generate_tests(self, metafunc):
        cases = cases_of(*self.suites)
        firsts = [case for case in cases if case is first_case(case.patch)]
        fixed = [case for case in cases if case in firsts or case.fixed_on]
        parameters = {
            "case": [_on(case.faulty_stack, case, case.name) for case in cases],
            "first": [_on(case.faulty_stack, case, case.name) for case in firsts],
            "whole_model": [
                _on(case.faulty_stack, case, case.name)
                for case in cases
                if isinstance(case.rig, WholeModel)
            ],
            "cold": [
                _on(case.faulty_stack, case, case.name, *[pytest.mark.full] * _is_slow(case))
                for case in firsts
            ],
            "fixed": [
                _on(case.fixed_on, case, case.name)
                if case.fixed_on
                else _on(case.faulty_stack, case, case.name, pytest.mark.full)
                for case in fixed
            ],
            "on_stack": [*_on_every_stack(cases)],
        }
        for name in parameters.keys() & metafunc.fixturenames:
            metafunc.parametrize(name, parameters[name] or [_NO_ROW])


def _on(stack, value, name, *marks):
    option = stack.removeprefix(f"{BASE}+")
    return pytest.param(value, id=name, marks=[pytest.mark.stack(option), *marks])


def _is_slow(case):
    return bool(case.faulty_on) or case.suite not in (CORE, DEEPSPEED)


_NO_ROW = pytest.param(None, marks=pytest.mark.stack())  # deselected, where pytest would skip


def _on_every_stack(cases):
    for patch in dict.fromkeys(case.patch for case in cases):
        rows = [case for case in cases if case.patch == patch]
        named = {stack for case in rows for stack in (case.faulty_stack, case.fixed_on)}
        for stack in stacks.of(rows[0].suite) if rows[0].suite.packages else ():
            marks = () if stack in named else (pytest.mark.full,)
            yield _on(stack, rows, f"{patch}-{stack}", *marks)


@functools.cache
def recording(case, is_on):
    return new_folder()


@functools.cache
def off(case):
    return outcome(case, {**all_but(case.patch), "record": recording(case, False)})


@functools.cache
def on(case):
    return outcome(case, {**ALL_ON, "record": recording(case, True)})


def is_right(run):
    return not (isinstance(run, Crash) or run.wrong or run.comparison.grad_norm.is_off)


def import_targets(case):
    for module in PATCHES[case.patch].required_modules:
        importlib.import_module(module)


def outcome_after(case, patching, state="active"):
    """With `patching()` in place of `apply()`. It must leave the patch in `state`."""

    def on_rank():
        import_targets(case)
        patching()
        found = status()[case.patch]
        assert found.state == state, found.why

    return outcome(case, on_rank)


@functools.cache
def with_the_fix(case, is_on):
    """On its fixed stack, or with its back-port."""
    if case.fixed_on:
        run = on(case) if is_on else off(case)
        states = {each[case.patch].state for each in run.statuses}
        assert states == {case.state_with_the_fix if is_on else "off"}
        return run

    def patching():
        case.backport()
        forget_examinations()
        apply(**ALL_ON if is_on else all_but(case.patch))

    return outcome_after(case, patching, case.state_with_the_fix if is_on else "off")
